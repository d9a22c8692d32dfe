# For any mmseg model: labels are 0 and 1, at 1024×1024.
data_root = "data/DIS5K"
size = (1024, 1024)
train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="LoadMask"),
    dict(type="RandomTrim", share=1 / 8),
    dict(type="SoftResize", scale=size),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
# Loads no annotations, for `mmseg.apis`.
test_pipeline = [dict(type="LoadPhoto"), dict(type="Resize", scale=size), dict(type="PackInputs")]
# The mask is loaded after resizing, so that metrics are computed at native resolution.
scoring_pipeline = [
    dict(type="LoadImageFromFile"),  # `MMSegInferencer` finds the transform by this name
    dict(type="Resize", scale=size),
    dict(type="LoadMask"),
    dict(type="PackInputs"),
]
tta_pipeline = [
    dict(type="LoadPhoto"),
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(type="Resize", scale=(side, side)) for side in (768, 1024, 1280)],
            [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)],
            [dict(type="LoadMask")],
            [dict(type="PackInputs")],
        ],
    ),
]
train_dataloader = dict(
    batch_size=8,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="DIS5KDataset", data_root=data_root, subsets="DIS-TR", pipeline=train_pipeline
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="DIS5KDataset", data_root=data_root, subsets="DIS-VD", pipeline=scoring_pipeline
    ),
)
test_dataloader = dict(
    val_dataloader,
    dataset=dict(
        val_dataloader["dataset"], subsets=["DIS-VD", "DIS-TE1", "DIS-TE2", "DIS-TE3", "DIS-TE4"]
    ),
)
val_evaluator = dict(type="DISMetric")
test_evaluator = dict(type="DISMetric")

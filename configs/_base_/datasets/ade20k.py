# Label 0 is "other", and is ignored.
dataset = dict(
    type="ADE20KDataset", data_root="data/ade/ADEChallengeData2016", reduce_zero_label=True
)
load_labels = dict(type="LoadLabels")
train_pipeline = [
    dict(type="LoadPhoto"),
    load_labels,
    dict(type="RandomResize", scale=(2048, 512), ratio_range=(0.4, 1.5), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(480, 480)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
# Loads no annotations, for `mmseg.apis`.
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="PackInputs"),
]
# `MMSegInferencer` finds the first transform by this name.
scoring_pipeline = [dict(type="LoadImageFromFile"), test_pipeline[1], load_labels, test_pipeline[2]]
tta_pipeline = [
    dict(type="LoadPhoto"),
    dict(
        type="TestTimeAug",
        transforms=[
            [
                dict(type="Resize", scale=(512 * quarters, 128 * quarters), keep_ratio=True)
                for quarters in range(2, 8)
            ],
            [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)],
            [load_labels],
            [dict(type="PackInputs")],
        ],
    ),
]
train_dataloader = dict(
    batch_size=4,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        dataset,
        data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        dataset,
        data_prefix=dict(img_path="images/validation", seg_map_path="annotations/validation"),
        pipeline=scoring_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator

# SegNet's version of CamVid, as data/camvid/{train,val}/{im,gt}. Label 11 is "unlabeled".
classes = [
    "sky",
    "building",
    "pole",
    "road",
    "pavement",
    "tree",
    "sign",
    "fence",
    "car",
    "pedestrian",
    "bicyclist",
]
dataset = dict(type="FolderDataset", data_root="data/camvid", classes=classes, ignored=[11])
load_labels = dict(type="LoadLabels")
train_pipeline = [
    dict(type="LoadPhoto"),
    load_labels,
    dict(type="RandomResize", scale=(480, 360), ratio_range=(0.4, 1.5), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(352, 352)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
# Loads no annotations, for `mmseg.apis`.
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(480, 360), keep_ratio=True),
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
                dict(type="Resize", scale=(120 * quarters, 90 * quarters), keep_ratio=True)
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
    dataset=dict(dataset, split="train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(dataset, split="val", pipeline=scoring_pipeline),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator

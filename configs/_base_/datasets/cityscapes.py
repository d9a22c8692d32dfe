# Cityscapes as downloaded: raw `labelIds` are mapped to the 19 training classes on loading.
dataset = dict(
    type="CityscapesDataset", data_root="data/cityscapes", seg_map_suffix="_gtFine_labelIds.png"
)
file_ids = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
load_labels = dict(type="LoadLabels", file_ids=file_ids)
train_pipeline = [
    dict(type="LoadPhoto"),
    load_labels,
    dict(type="RandomResize", scale=(2048, 1024), ratio_range=(0.4, 1.5), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(512, 512)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
# Loads no annotations, for `mmseg.apis`.
test_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Resize", scale=(1536, 768), keep_ratio=True),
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
                dict(type="Resize", scale=(512 * quarters, 256 * quarters), keep_ratio=True)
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
        data_prefix=dict(img_path="leftImg8bit/train", seg_map_path="gtFine/train"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        dataset,
        data_prefix=dict(img_path="leftImg8bit/val", seg_map_path="gtFine/val"),
        pipeline=scoring_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator

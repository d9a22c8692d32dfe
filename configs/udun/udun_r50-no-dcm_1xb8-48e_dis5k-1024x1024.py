# Table 2: trunk features come from the small input, structure features from the large one.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(
    neck=dict(
        trunk_levels=("LR5", "LR4", "LR3", "LR2", "LR1"),
        structure_levels=("HR5", "HR4", "HR3", "HR2", "HR1"),
    )
)

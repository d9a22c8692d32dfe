# Table 5: a single 1024×1024 input.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(backbone=dict(dual=False))

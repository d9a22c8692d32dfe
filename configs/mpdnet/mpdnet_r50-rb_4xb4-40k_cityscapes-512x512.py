# Table 2: RB only.
_base_ = "./mpdnet_r50-1x256_4xb4-40k_cityscapes-512x512.py"

model = dict(auxiliary_head=None)

# Table 5: RB only.
_base_ = "./mpdnet_r50-1x256_4xb4-125k_ade20k-480x480.py"

model = dict(auxiliary_head=None)

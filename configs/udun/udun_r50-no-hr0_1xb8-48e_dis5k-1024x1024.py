# Table 6: the decoders end at stride 2.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(neck=dict(detail_channels=None), decode_head=dict(detail_channels=None))

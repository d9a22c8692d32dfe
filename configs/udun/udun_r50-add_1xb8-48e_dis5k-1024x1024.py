# Table 4: a sum instead of TSA.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(decode_head=dict(union_decoder=dict(tsa=dict(type="AddAggregation"))))

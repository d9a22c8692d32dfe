# Table 3: sums instead of the structure decoder.
_base_ = "./udun_r50_1xb8-48e_dis5k-1024x1024.py"

model = dict(decode_head=dict(structure_decoder=dict(filtering=False, refine=False)))

# No results or weights are listed, since we have not trained fully on these datasets.
Collections:
- Name: UDUN
  License: Apache License 2.0
  Paper:
    Title: 'Unite-Divide-Unite: Joint Boosting Trunk and Structure for High-accuracy Dichotomous Image Segmentation'
    URL: https://arxiv.org/abs/2307.14052
  README: projects/udun/README.md
Models:
- Name: udun_lite_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_lite_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_plus-own-scale_1xb8-48e_dis5k-512x512
  In Collection: UDUN
  Config: configs/udun/udun_plus-own-scale_1xb8-48e_dis5k-512x512.py
  Metadata:
    Training Data: DIS5K
- Name: udun_plus_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_plus_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r18_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r18_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r34_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r34_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-add_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-add_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-concat_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-concat_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-no-dcm_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-no-dcm_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-no-filtering_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-no-filtering_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-no-hr0_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-no-hr0_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-no-structure-decoder_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-no-structure-decoder_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-no-trunk-decoder_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-no-trunk-decoder_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-single_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-single_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-single_1xb8-48e_dis5k-256x256
  In Collection: UDUN
  Config: configs/udun/udun_r50-single_1xb8-48e_dis5k-256x256.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50-unshared_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50-unshared_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: udun_r50_1xb8-48e_dis5k-1024x1024
  In Collection: UDUN
  Config: configs/udun/udun_r50_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K

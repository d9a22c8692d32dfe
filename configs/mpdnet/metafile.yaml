# No results or weights are listed, since we have not trained fully on these datasets.
Collections:
- Name: MPDNet
  License: Apache License 2.0
  Paper:
    Title: Efficient Semantic Segmentation Using Multi-Path Decoder
    URL: https://doi.org/10.3390/app10186386
  README: projects/mpdnet/README.md
Models:
- Name: mpdnet_lite_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_lite_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_max_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_max_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_plus_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_plus_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r101-ms_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r101-ms_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r101-ms_4xb4-40k_cityscapes-768x768
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r101-ms_4xb4-40k_cityscapes-768x768.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r101_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r101_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r101_4xb4-40k_cityscapes-768x768
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r101_4xb4-40k_cityscapes-768x768.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r18-baseline_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r18-baseline_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r18_1xb16-6k_camvid-352x352
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r18_1xb16-6k_camvid-352x352.py
  Metadata:
    Training Data: CamVid
- Name: mpdnet_r18_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r18_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-1x256_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-1x256_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r50-1x256_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-1x256_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-2x128_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-2x128_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-4x128_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-4x128_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-8x32_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-8x32_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-8x64_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-8x64_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-baseline_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-baseline_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r50-baseline_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-baseline_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-rb_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-rb_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r50-rb_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-rb_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50-submission_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50-submission_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50_1xb16-6k_camvid-352x352
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50_1xb16-6k_camvid-352x352.py
  Metadata:
    Training Data: CamVid
- Name: mpdnet_r50_4xb4-125k_ade20k-480x480
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50_4xb4-125k_ade20k-480x480.py
  Metadata:
    Training Data: ADE20K
- Name: mpdnet_r50_4xb4-40k_cityscapes-512x512
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50_4xb4-40k_cityscapes-512x512.py
  Metadata:
    Training Data: Cityscapes
- Name: mpdnet_r50_4xb4-40k_cityscapes-768x768
  In Collection: MPDNet
  Config: configs/mpdnet/mpdnet_r50_4xb4-40k_cityscapes-768x768.py
  Metadata:
    Training Data: Cityscapes

# No results or weights are listed, since we have not trained fully on these datasets.
Collections:
- Name: DIS5K baselines
  License: Apache License 2.0
Models:
- Name: bisenetv1_r18_1xb8-48e_dis5k-1024x1024
  In Collection: DIS5K baselines
  Config: configs/baselines/bisenetv1_r18_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K
- Name: fcn_hr48_1xb8-48e_dis5k-1024x1024
  In Collection: DIS5K baselines
  Config: configs/baselines/fcn_hr48_1xb8-48e_dis5k-1024x1024.py
  Metadata:
    Training Data: DIS5K

import pytest

from fineseg.data.pairing import match_names


@pytest.mark.parametrize(
    ("images", "masks", "expected_masks"),
    [
        ("a b", "b a_mask", "a_mask b"),
        ("a a_mask", "a a_mask", "a a_mask"),
        ("ISIC_1 ISIC_2", "ISIC_1_segmentation ISIC_2_Segmentation", None),
        ("0_img 1_img", "0_masks 1_masks", None),
        ("21_training 22_training", "21_manual1 22_manual1", None),
        ("Image_01L Image_01R", "Image_01L_1stHO Image_01R_1stHO", None),
        ("im0001 im0002", "im0001.ah im0002.ah", None),
        ("x/img_10 y/img_10 y/img_11", "x/mask_10 y/mask_10 y/mask_11", None),
        ("a_1 b_1", "a_2 b_2", ""),
        ("img_10 img_11", "img_20 img_21", ""),
        ("a", "b", ""),
        ("train_1 train_2", "val_1 val_2", ""),
        ("1_left 2_left", "1_x 2_x 1_y 2_y", ""),
    ],
)
def test_match_names(images, masks, expected_masks):
    result = match_names(*({name: name for name in names.split()} for names in (images, masks)))
    expected = (masks if expected_masks is None else expected_masks).split()
    assert list(result.samples.values()) == list(zip(images.split(), expected, strict=False))

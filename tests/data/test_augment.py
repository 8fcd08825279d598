import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from vit_jax.config.schema import AugmentConfig
from vit_jax.data import augment, randaugment

KEY = jax.random.key(0)


def _photo(side):
    coarse = np.random.default_rng(side).integers(20, 200, (8, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def test_crops_are_all_the_windows_of_the_reflected_image():
    image = np.arange(20, dtype=np.uint8).reshape(4, 5)
    crops = jax.jit(augment.crop, static_argnums=2)(
        KEY, np.tile(image[..., None], (200, 1, 1, 1)), 1
    )
    padded = np.pad(image, 1, "reflect")
    windows = {padded[y : y + 4, x : x + 5].tobytes() for y in range(3) for x in range(3)}
    assert {crop.tobytes() for crop in np.asarray(crops)} == windows


@pytest.mark.parametrize(("width", "quarters"), [(3, (0, 1, 2, 3)), (4, (0, 2))])
def test_turning_gives_every_turn_that_keeps_the_shape(width, quarters):
    image = np.arange(3 * width, dtype=np.uint8).reshape(3, width, 1)
    turned = np.asarray(jax.jit(augment.turn)(KEY, np.tile(image, (64, 1, 1, 1))))
    assert {x.tobytes() for x in turned} == {np.rot90(image, n).tobytes() for n in quarters}


def test_cutout_blanks_one_square():
    holes = (
        np.asarray(jax.jit(augment.cutout, static_argnums=2)(KEY, np.ones((99, 12, 16, 1)), 4))[
            ..., 0
        ]
        == 0
    )
    heights, widths = holes.any(2).sum(1), holes.any(1).sum(1)
    assert (holes.sum((1, 2)) == heights * widths).all()
    assert set(heights) == set(widths) == {2, 3, 4}


def test_erasing_follows_its_probability_and_area():
    erased = jax.jit(augment.erase, static_argnums=2)(KEY, np.full((800, 32, 32, 1), 9.0), 0.25)
    areas = (np.asarray(erased) != 9).mean((1, 2, 3))
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.05)
    assert 0.25 < areas.max() <= 0.33


@pytest.mark.parametrize(
    "options", [{"mixup": 0.8}, {"cutmix": 1.0}, {"mixup": 1.0, "cutmix": 1.0}]
)
def test_mixed_targets_follow_the_pixels(options):
    """Each class is one colour channel, so a picture's mean colour must equal its target."""
    targets = np.eye(4, dtype=np.float32)[np.arange(400) % 4]
    images = np.broadcast_to(targets[:, None, None], (400, 16, 16, 4))
    config = AugmentConfig(mix_probability=0.5, **options)
    batch = jax.jit(augment.mix, static_argnums=2)(
        KEY, {"images": images, "targets": targets}, config
    )
    images, targets = jax.device_get((batch["images"], batch["targets"]))
    np.testing.assert_allclose(images.mean((1, 2)), targets, atol=1e-5)
    mixed = targets.max(1) < 1
    assert mixed.mean() == pytest.approx(0.5, abs=0.1)
    is_cut = np.isin(images[mixed], (0, 1)).all((1, 2, 3))
    assert is_cut.mean() == pytest.approx(("cutmix" in options) / len(options), abs=0.12)


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize(
    ("name", "amounts", "pillow"),
    [
        ("autocontrast", [()], ImageOps.autocontrast),
        ("equalize", [()], ImageOps.equalize),
        ("posterize", [(4,), (7,)], ImageOps.posterize),
        ("solarize", [(0,), (100,)], ImageOps.solarize),
        *[
            (
                kind.__name__.lower(),
                [(0.2,), (1.8,)],
                lambda image, f, kind=kind: kind(image).enhance(f),
            )
            for kind in (
                ImageEnhance.Color,
                ImageEnhance.Contrast,
                ImageEnhance.Brightness,
                ImageEnhance.Sharpness,
            )
        ],
    ],
)
def test_colour_operations_agree_with_pillow(name, amounts, pillow, side):
    photo, operation = _photo(side), jax.jit(getattr(randaugment, name))
    for amount in amounts:
        ours = operation(np.asarray(photo, np.float32), *amount)
        np.testing.assert_allclose(ours, np.asarray(pillow(photo, *amount)), atol=1)


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize("level", [-0.9, 0.53])
def test_warps_agree_with_pillow(level, side):
    photo, grey = _photo(side), (128,) * 3
    shear, shift = 0.3 * level, round(0.45 * level * side)
    affines = [
        (1, shear, -shear * side / 2, 0, 1, 0),
        (1, 0, 0, shear, 1, -shear * side / 2),
        (1, 0, shift, 0, 1, 0),
        (1, 0, 0, 0, 1, shift),
    ]
    expected = [photo.rotate(30 * level, fillcolor=grey)]
    expected += [
        photo.transform(photo.size, Image.Transform.AFFINE, a, fillcolor=grey) for a in affines
    ]
    for matrix, theirs in zip(randaugment.warp_matrices(level, side, side), expected, strict=True):
        ours = jax.jit(randaugment.warp)(np.asarray(photo, np.float32), matrix)
        assert (ours == np.asarray(theirs)).mean() > 0.99  # Pillow's coordinates are fixed-point


def test_randaugment_uses_every_operation_with_both_signs():
    images = jnp.tile(np.asarray(_photo(32)), (500, 1, 1, 1))
    out = np.asarray(jax.jit(randaugment.randaugment, static_argnums=(2, 3))(KEY, images, 1, 7.0))
    assert out.dtype == np.uint8
    assert len({image.tobytes() for image in out}) == 5 + 2 * 9


@pytest.mark.parametrize("levels", [1, 2, 40, 256])
def test_equalizing_by_products_is_exact(levels):
    values = np.random.default_rng(levels).integers(256 - levels, 256, (70, 90), np.uint8)
    ours = jax.jit(randaugment._by_products)(values.astype(np.int32))
    np.testing.assert_array_equal(ours, ImageOps.equalize(Image.fromarray(values)))


def test_warps_in_one_pass_equal_one_after_the_other():
    photo, warp = np.asarray(_photo(32)), jax.jit(randaugment.warp)
    matrices = randaugment.warp_matrices(0.7, 32, 32)
    for first, second in itertools.product(matrices, matrices):
        np.testing.assert_array_equal(warp(photo, first, second), warp(warp(photo, first), second))


@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_mixing_shares_follow_the_beta_distribution(alpha):
    ours = np.sort(augment.beta(KEY, alpha, 20_000))
    theirs = np.sort(np.random.default_rng(0).beta(alpha, alpha, 20_000))
    assert np.abs(ours - theirs).mean() < 0.01

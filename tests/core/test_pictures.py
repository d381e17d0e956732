import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps, TiffImagePlugin

from sightrank.encoders.pictures import prepare, thumbnail
from sightrank.errors import TooLarge, Unreadable, UnsupportedPicture
from sightrank.limits import MAX_PICTURE_BYTES

SIZE = 64


def scene(size=(240, 160)):
    colours = np.random.default_rng(0).integers(40, 215, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def gap(first, second):
    return np.abs(prepare(first, SIZE).astype(int) - prepare(second, SIZE)).mean()


@pytest.mark.parametrize("format", ["JPEG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"])
def test_every_accepted_format_gives_nearly_the_same_pixels(format):
    assert gap(saved(scene(), format), saved(scene())) < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_shortcuts_for_large_pictures_match_a_plain_decode(format):
    data = saved(scene((1203, 905)), format)
    plain = Image.open(io.BytesIO(data)).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    assert np.abs(prepare(data, SIZE).astype(int) - np.asarray(plain)).mean() < 1.5


@pytest.mark.parametrize("size", [(2_003, 1_501), (20_011, 131), (70, 30_001), (50, 40)])
def test_shrinking_in_strips_gives_exactly_what_one_resize_gives(size):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    whole = noise.resize((SIZE, SIZE), Image.Resampling.BILINEAR, reducing_gap=3)
    np.testing.assert_array_equal(prepare(saved(noise, "BMP"), SIZE), whole)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(scene(), exif=exif))))
    assert gap(saved(scene(), format, exif=exif), saved(upright)) < 3


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF")])
def test_other_colour_models_look_like_rgb(mode, format):
    assert gap(saved(scene().convert(mode), format), saved(scene())) < 3


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    stored = Image.merge("RGB", scene().split()[::-1])
    assert gap(saved(stored, icc_profile=swapped), saved(scene())) < 1


def test_damaged_metadata_does_not_spoil_a_picture():
    data = saved(scene(), "JPEG", icc_profile=b"not a profile", exif=b"Exif\0\0not a header")
    assert gap(data, saved(scene())) < 3


@pytest.mark.parametrize(("format", "type"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_sixteen_bit_grey_keeps_its_tones(format, type):
    grey = scene().convert("L")
    deep = Image.fromarray((np.asarray(grey, np.uint16) * 257).astype(type))
    assert gap(saved(deep, format), saved(grey)) == 0


def test_transparency_is_white_whatever_colour_hides_under_it():
    hidden, flat = scene().convert("RGBA"), scene()
    ImageDraw.Draw(hidden).rectangle((0, 0, 100, 90), (255, 0, 0, 0))
    ImageDraw.Draw(flat).rectangle((0, 0, 100, 90), "white")
    assert np.abs(prepare(saved(hidden), SIZE).astype(int) - prepare(saved(flat), SIZE)).max() <= 2


@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_a_transparent_colour_key_is_white(mode):
    assert prepare(saved(Image.new(mode, (8, 8), 0), transparency=0), SIZE).min() == 255


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_that_fades_in_and_out_is_known_by_its_full_frame(format):
    blank = Image.new("RGB", scene().size, "white")
    frames = [Image.blend(blank, scene(), 0.4), scene(), blank]
    assert gap(saved(blank, format, save_all=True, append_images=frames, duration=100), saved(scene())) < 4


def test_a_phone_jpeg_with_further_images_is_known_by_its_first():
    data = saved(scene(), "MPO", save_all=True, append_images=[Image.effect_noise((240, 160), 80)])
    assert gap(data, saved(scene())) < 3


@pytest.mark.parametrize("size", [(728, 90), (160, 600)])
def test_a_banner_keeps_both_its_ends(size):
    banner = Image.new("RGB", size, "white")
    banner.paste("red", (0, 0, 30, 30))
    banner.paste("blue", (size[0] - 30, size[1] - 30, *size))
    pixels = prepare(saved(banner), SIZE)
    assert (pixels[0, 0].tolist(), pixels[-1, -1].tolist()) == ([255, 0, 0], [0, 0, 255])


def test_a_thumbnail_keeps_its_shape_upright_and_never_grows():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(scene(), "JPEG", exif=exif)
    small, large = (Image.open(io.BytesIO(thumbnail(data, size))) for size in (60, 999))
    assert (small.format, small.size, large.size) == ("JPEG", (40, 60), (160, 240))
    assert not small.getexif()


@pytest.mark.parametrize(
    "data",
    [
        b'<svg xmlns="http://www.w3.org/2000/svg"/>',
        b"%PDF-1.7\n",
        b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom",
        saved(scene(), "PPM"),
    ],
    ids=["svg", "pdf", "mp4", "ppm"],
)
def test_other_files_are_refused_with_the_accepted_formats(data):
    with pytest.raises(UnsupportedPicture, match="JPEG, PNG, GIF") as refusal:
        prepare(data, SIZE)
    assert refusal.value.field == "image"


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"])
def test_a_truncated_file_is_unreadable(format):
    data = saved(scene(), format)
    for length in (0, 20, len(data) // 2):
        with pytest.raises(Unreadable) as refusal:
            prepare(data[:length], SIZE)
        assert refusal.value.field == "image"


@pytest.mark.parametrize(("size", "limit"), [((11_000, 11_000), "120 megapixels"), ((1, 10**8), "65535")])
def test_too_many_pixels_are_refused_from_the_header_alone(size, limit):
    png = saved(scene())
    header = b"IHDR" + struct.pack(">II", *size) + png[24:29]
    with pytest.raises(TooLarge, match=limit):
        prepare(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], SIZE)


def test_a_tiff_is_charged_for_its_tile():
    tiff = saved(scene(), "TIFF", tiffinfo={65_000: 16_000, 65_001: 16_000})
    for stand_in, tag in ((65_000, TiffImagePlugin.TILEWIDTH), (65_001, TiffImagePlugin.TILELENGTH)):
        tiff = tiff.replace(struct.pack("<H", stand_in), struct.pack("<H", tag), 1)  # Pillow writes no tiles
    with pytest.raises(TooLarge, match="67 megapixels"):
        prepare(tiff, SIZE)


def test_a_jpeg_of_endless_scans_is_refused():
    jpeg = saved(Image.new("L", (2_000, 2_000)), "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(TooLarge, match="scans"):
        prepare(jpeg[:-2] + last_scan * 2_000 + jpeg[-2:], SIZE)


def test_a_phones_largest_photograph_is_accepted():
    assert prepare(saved(Image.new("RGB", (12_000, 9_000), "white"), "JPEG"), SIZE).min() == 255


def test_too_many_bytes_are_refused():
    with pytest.raises(TooLarge, match="MiB"):
        prepare(bytes(MAX_PICTURE_BYTES + 1), SIZE)


def test_every_public_test_picture_is_prepared(real_data):
    paths = [path for path in (real_data / "images").glob("*/*") if path.stem != "LICENSE"]
    prepared = [prepare(path.read_bytes(), SIZE) for path in paths]
    assert {(pixels.shape, pixels.dtype.name) for pixels in prepared} == {((SIZE, SIZE, 3), "uint8")}


@pytest.mark.parametrize(
    "pattern",
    ["exif_orientation/*.jpg", "pillow/hopper.*", "pillow/iss634.*", "pngsuite/t[bp][!0]n[23]*"],
)
def test_real_variants_of_a_picture_agree(real_data, pattern):
    first, *others = (path.read_bytes() for path in sorted((real_data / "images").glob(pattern)))
    assert max(gap(first, other) for other in others) < 4

"""Chooses the sizes and the schedule that the spec leaves open, by the number of pictures."""

from dataclasses import dataclass

from sightrank.spec import CodebookSpec

# Bounds memory: this many ResNet-50 features take 1.4 GB. It is enough for the largest default sizes.
MAX_PICTURES = 100_000
MIN_DESCRIPTIONS = 20


@dataclass(frozen=True)
class Plan:
    sizes: list[int]
    epochs: int
    batch_size: int


def plan_for(spec: CodebookSpec, pictures: int) -> Plan:
    # k-means needs about 39 points for a codeword. Segment IDs get more, or a CTR model memorises ads.
    coarse = spec.coarse_codewords or _power_of_two(pictures // 39, 4, 2048)
    fine = spec.codewords or _power_of_two(pictures // 100, 4, 256)
    sizes = [coarse] * spec.coarse + [fine] * spec.segments
    return Plan(
        sizes=[] if spec.quantization == "none" else [min(size, pictures) for size in sizes],
        epochs=spec.epochs or (5 if spec.fine_tune else 10),
        batch_size=spec.batch_size or _power_of_two(pictures // 16, 16, 64 if spec.fine_tune else 1024),
    )


def _power_of_two(target: int, least: int, most: int) -> int:
    return 1 << min(max(target, least), most).bit_length() - 1

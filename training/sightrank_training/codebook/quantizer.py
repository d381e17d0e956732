"""The coarse and product quantizer (Eq. 3 to 12): soft for training, hard for visual IDs."""

import warnings
from collections.abc import Callable

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn

_TINY = 1e-8


class Codebook(nn.Module):
    """The codewords of one position of the visual IDs."""

    gap: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.codewords = nn.Parameter(torch.zeros(size, width))
        self.register_buffer("gap", torch.ones(()))

    def nearest(self, points: Tensor) -> Tensor:
        return (self.codewords.square().sum(1) - 2 * points @ self.codewords.T).argmin(1)

    def distances(self, points: Tensor) -> Tensor:
        squares = points.square().sum(1, keepdim=True) + self.codewords.square().sum(1)
        # The root's gradient is infinite at zero.
        return (squares - 2 * points @ self.codewords.T).clamp_min(_TINY).sqrt()

    def assignments(self, points: Tensor, beta: float) -> Tensor:
        """Eq. 4, in units of the usual gap between the two nearest codewords, so β suits any features."""
        return torch.softmax(-beta / self.gap * self.distances(points), dim=1)

    @torch.no_grad()
    def fit(self, points: Tensor, seed: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # duplicates leave fewer clusters
            means = KMeans(len(self.codewords), n_init=1, max_iter=30, random_state=seed)
            self.codewords.copy_(torch.from_numpy(means.fit(points.cpu().numpy()).cluster_centers_))
        if len(self.codewords) > 1:
            two = self.distances(points[:10_000]).topk(2, largest=False).values
            self.gap.copy_(two.diff().median().clamp_min(1e-3))


class Quantizer(nn.Module):
    """With no sizes it has no IDs, and passes vectors through."""

    def __init__(self, width: int, sizes: list[int], coarse: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.coarse = coarse and bool(sizes)
        segments = len(sizes) - self.coarse
        widths = [width] * self.coarse + [width // max(segments, 1)] * segments
        self.books = nn.ModuleList(map(Codebook, sizes, widths))

    @property
    def codebooks(self) -> list[Codebook]:
        return [book for book in self.books if isinstance(book, Codebook)]

    def codewords(self) -> list[Tensor]:
        return [book.codewords.data for book in self.codebooks]

    def soft(self, vectors: Tensor, beta: float) -> Tensor:
        return self._recover(vectors, lambda book, points: book.assignments(points, beta) @ book.codewords)

    def hard(self, vectors: Tensor) -> tuple[list[Tensor], Tensor]:
        """The IDs, [B] for each position, and the vectors [B, D] that they stand for."""
        ids = []

        def choose(book: Codebook, points: Tensor) -> Tensor:
            ids.append(book.nearest(points))
            return book.codewords[ids[-1]]

        return ids, self._recover(vectors, choose)

    @torch.no_grad()
    def fit(self, vectors: Tensor, seed: int) -> None:
        """Sets every codebook by k-means: the coarse one, then each segment of what it leaves."""

        def choose(book: Codebook, points: Tensor) -> Tensor:
            book.fit(points, seed)
            return book.codewords[torch.cat([book.nearest(part) for part in points.split(4096)])]

        self._recover(vectors, choose)

    def _recover(self, vectors: Tensor, choose: Callable[[Codebook, Tensor], Tensor]) -> Tensor:
        if not (books := self.codebooks):
            return vectors
        centres = choose(books.pop(0), vectors) if self.coarse else torch.zeros_like(vectors)
        segments = (vectors - centres).chunk(len(books), dim=1)
        return centres + torch.cat([choose(*pair) for pair in zip(books, segments, strict=True)], dim=1)

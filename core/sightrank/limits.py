"""The stated limits on input. docs/api.md lists them for users."""

MAX_CANDIDATES = 10_000
MAX_EVENTS = 10_000
MAX_AD_CHANGES = 10_000
MAX_ADS_IN_A_PAGE = 1_000
MAX_EXPLAINED_ADS = 200
MAX_ID_LENGTH = 256
MAX_LIST_LENGTH = 1_000
MAX_TEXT_LENGTH = 20_000
MAX_NUMBER = 1e38
MAX_BID = 1e12
MAX_JSON_BYTES = 8 << 20
MAX_JSON_VALUES = 400_000
MAX_CANDIDATE_ITEMS = 100_000
"""The words and list items that a model may read from all the candidates of one request."""
MAX_FEATURES_BYTES = 256 << 10
MAX_PICTURE_BYTES = 32 << 20
MAX_PICTURE_PIXELS = 120_000_000
MAX_PICTURE_SIDE = 65_535
MAX_COUNT = 1e12
MAX_POSITIONS = 64
MAX_DAY_NUMBER = 1e6
"""A `time` feature refuses numbers up to this, which are years or day numbers and not epoch seconds."""

"""Reader versions. A checkpoint stores one, so that its data is always read as it was in training.

To change the value that a cell or a pixel is read as, increment `READER_VERSION`, add the new rule
to `MinVersion`, and keep the old rule for earlier versions.
"""

READER_VERSION = 4


class MinVersion:
    """The first reader version that applies each rule: `if version >= MinVersion.FOOTERS`."""

    FOOTERS = 3  # summary rows are found by their values, and dropped with any notes
    SHEET_CELLS = 3  # merged cells are filled, and errors such as #DIV/0! are missing values
    MISSING_SENTINELS = 3  # `gaps` also matches other spellings of a number, and ISO dates
    DECIMAL_HINTS = 3  # a semicolon separator or a euro sign makes 1.234 ambiguous
    CHUNKED_TABLES = 3  # no rule needs a whole column, so a table can be read in chunks and cached
    ROW_HASHES = 3  # the current hashes of category columns and of numeric targets
    STRAY_LINE_BREAKS = 3  # a stray line break in a file of lines does not start a sample
    INTENSITY_TOLERANCE = 3  # high-depth pixels may exceed a standard intensity range
    TYPED_COLUMNS = 4  # periods, intervals, decimals, float16 and object columns keep their values
    TIME_ZONES = 4  # timestamps are converted to the time zone of the training data
    MICROSECONDS = 4  # times and INT96 timestamps have microsecond resolution
    UNSPACED_SCRIPTS = 4  # full-width digits, and notes in scripts without spaces
    UNITS_ROW = 4  # a row of units below the header is dropped
    SHEET_SELECTION = 4  # the visible sheet whose header has the required columns is read

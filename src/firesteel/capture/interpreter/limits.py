"""How far the tracer unrolls and inlines before it rolls or splits a loop, or lets CPython take over."""

MAX_DEPTH = 256  # frames
# A loop with a constant count is rolled, if its turns are alike, once it is past both numbers of any pair. Until then
# unrolling starts about as soon, and it lets turns fuse.
FEWEST_ROLLED = 8
WORTH_ROLLING = ((FEWEST_ROLLED, 2000), (32, 400), (128, 0))  # turns, operations
WORTH_SYMBOLS = 2500  # operations that take as long to compile as sympy takes to load, which a loop's index needs
MAX_ITERATIONS = 4096  # of any one loop
LONG_LOOP, LONG_LOOP_NODES = 400, 2000  # a loop past both is split at its header, so that compile time stays in seconds
MAX_LOOP_NODES = 16_000
SHORT_LOOP = 128  # items; after a break in a longer loop, each iteration is a segment
NODES_WORTH_A_SEGMENT = 4  # with fewer, going from segment to segment costs more than eager does
MAX_NODES = 32_000  # in one graph
MAX_WORK = 400_000  # instructions without a tensor operation
MAX_ITEMS = 20_000  # in one container
MOST_COMPARED = 512  # items of two sequences
MAX_NESTING = 100  # of the objects that a segment builds

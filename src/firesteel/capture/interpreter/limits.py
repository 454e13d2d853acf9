"""How far the tracer unrolls and inlines before it rolls a loop, or lets CPython take over."""

MAX_DEPTH = 256  # frames
MAX_ITERATIONS = 4096  # of any one loop
LONG_LOOP, LONG_LOOP_NODES = 400, 2000  # a loop past both is rolled, so that compile time stays in seconds
MAX_LOOP_NODES = 16_000
SHORT_LOOP = 128  # items; after a break in a longer loop, each iteration is a segment
NODES_WORTH_A_SEGMENT = 4  # with fewer, going from segment to segment costs more than eager does
MAX_NODES = 32_000  # in one graph
MAX_WORK = 400_000  # instructions without a tensor operation
MAX_ITEMS = 20_000  # in one container
MOST_COMPARED = 512  # items of two sequences
MAX_NESTING = 100  # of the objects that a segment builds

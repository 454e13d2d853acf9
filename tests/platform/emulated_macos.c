/* The functions of macOS that firesteel uses and Linux lacks, for emulated_macos.py. Each aborts on a wrong call. */
#include <linux/futex.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) if (!(condition)) abort()
#define NOTE(counter) __atomic_add_fetch(&counter, 1, __ATOMIC_RELAXED)

long teams, sleeps, flushes;
static __thread int may_write_code, next_team_size;

void pthread_jit_write_protect_np(int is_protected) {
    REQUIRE(may_write_code == is_protected);
    may_write_code = !is_protected;
}

void sys_icache_invalidate(char *start, size_t size) {
    REQUIRE(!may_write_code);
    __builtin___clear_cache(start, start + size);
    NOTE(flushes);
}

size_t malloc_zone_pressure_relief(void *zone, size_t goal) { return 0; }

uint64_t clock_gettime_nsec_np(int clock) {
    struct timespec now;
    REQUIRE(clock == 8 && !clock_gettime(CLOCK_MONOTONIC, &now));
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

int __ulock_wait(uint32_t operation, uint32_t *word, uint64_t value, uint32_t timeout) {
    REQUIRE(operation == 0x1000001 && value >> 32 == 0 && timeout == 0);
    NOTE(sleeps);
    return syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL);
}

int __ulock_wake(uint32_t operation, uint32_t *word, uint64_t value) {
    REQUIRE(operation == 0x1000101 && value == 0);
    return syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

/* Like an M1, which has neither i8mm nor bfloat16. Sizes have 4 bytes or 8. */
static const struct { const char *name; size_t size; union { int64_t number; char text[16]; }; } FACTS[] = {
    {"machdep.cpu.brand_string", 9, {.text = "Apple M1"}},
    {"hw.perflevel0.logicalcpu", 4, {4}},
    {"hw.perflevel0.l1dcachesize", 4, {128 << 10}},
    {"hw.perflevel0.l2cachesize", 8, {12 << 20}},
    {"hw.perflevel0.cpusperl2", 4, {4}},
    {"hw.optional.arm.FEAT_LSE", 4, {1}},
    {"hw.optional.arm.FEAT_FP16", 4, {1}},
    {"hw.optional.arm.FEAT_DotProd", 4, {1}},
    {"hw.optional.arm.FEAT_I8MM", 4, {0}},
};

int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size) {
    REQUIRE(!new_value && !new_size);
    for (size_t i = 0; i < sizeof FACTS / sizeof *FACTS; i++)
        if (!strcmp(name, FACTS[i].name) && *size >= FACTS[i].size) {
            memcpy(value, FACTS[i].text, *size = FACTS[i].size);
            return 0;
        }
    return -1;
}

/* libomp's interface, over the libgomp of Linux's torch. */
typedef void microtask(int32_t *, int32_t *, void *);
struct job { microtask *task; void *argument; };
void GOMP_parallel(void (*)(struct job *), struct job *, unsigned, unsigned);

static void run_member(struct job *job) {
    int32_t number = 0;
    job->task(&number, &number, job->argument);
}

int32_t __kmpc_global_thread_num(void *location) { return 0; }
void __kmpc_push_num_threads(void *location, int32_t caller, int32_t size) { next_team_size = size; }

/* Apple's first variadic argument lies on the stack, where Linux's ninth argument does. */
void __kmpc_fork_call(void *location, int32_t count, microtask *task, long x3, long x4, long x5, long x6, long x7,
                      void *argument) {
    REQUIRE(count == 1);
    NOTE(teams);
    GOMP_parallel(run_member, &(struct job){task, argument}, next_team_size, 0);
}

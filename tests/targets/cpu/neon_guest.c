/* Runs one native call on AArch64, for emulated_neon.py. The file holds the job below, then code and data. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Steps(void *table, void *slots, void *team, int64_t thread, int64_t threads);

/* Places are offsets in the file. `fixups` are pairs: a place, and the place of a symbol's name or 0 for the file. */
static struct Job { int64_t code_end, steps, table, slots, team, threads, fixups, fixup_count; } *job;
static char *file;

static void *member(void *thread) {
    Steps *steps = (Steps *)(file + job->steps);
    steps(file + job->table, file + job->slots, file + job->team, (int64_t)thread, job->threads);
    return NULL;
}

int main(int count, char **arguments) {
    int descriptor = open(arguments[1], O_RDWR);
    file = mmap(NULL, lseek(descriptor, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    job = (struct Job *)file;
    void *library = dlopen("libm.so.6", RTLD_NOW);
    int64_t *fixup = (int64_t *)(file + job->fixups);
    for (int64_t i = 0; i < job->fixup_count; i++, fixup += 2) {
        char *address = fixup[1] ? dlsym(library, file + fixup[1]) : file;
        if (!address) return fprintf(stderr, "no symbol %s\n", file + fixup[1]);
        *(int64_t *)(file + fixup[0]) += (int64_t)address;
    }
    if (mprotect(file, job->code_end, PROT_READ | PROT_EXEC)) return perror("mprotect"), 1;
    pthread_t others[job->threads];
    for (int64_t i = 1; i < job->threads; i++) pthread_create(&others[i], NULL, member, (void *)i);
    member(0);
    for (int64_t i = 1; i < job->threads; i++) pthread_join(others[i], NULL);
    return 0;
}

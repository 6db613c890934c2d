/* The memory that both sides of a bare contender map. */

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "peer.h"

static void *map_segment(size_t bytes) {
    int file = shm_open(getenv("PEER_NAME"), O_RDWR | O_CREAT, 0600);
    CHECK(file >= 0 && !ftruncate(file, bytes));
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Two slots in each direction, which are written and read in place, and nothing else. */

#include <stdatomic.h>
#include <string.h>

#include "segment.h"

#define SLOTS 2

struct slots {
    _Alignas(128) _Atomic size_t written;
    _Alignas(128) _Atomic size_t released;
    _Alignas(4096) uint8_t bytes[];
};

static struct slots *outward, *inward;
static size_t written, taken;

static void prepare(int side) {
    size_t each = sizeof *outward + SLOTS * size;
    CHECK(size % _Alignof(struct slots) == 0);
    uint8_t *both = map_segment(2 * each);
    outward = (struct slots *)(both + side * each), inward = (struct slots *)(both + !side * each);
}

int peer_listen(void) {
    prepare(0);
    return 0;
}

void peer_accept(void) {}

void peer_connect(int port) {
    prepare(1);
}

uint8_t *peer_loan(void) {
    while (written - atomic_load_explicit(&outward->released, memory_order_acquire) == SLOTS) {}
    return outward->bytes + written % SLOTS * size;
}

void peer_send(const uint8_t *message) {
    uint8_t *slot = peer_loan();
    if (message != slot) memcpy(slot, message, size);
    atomic_store_explicit(&outward->written, ++written, memory_order_release);
}

const uint8_t *peer_receive(void) {
    atomic_store_explicit(&inward->released, taken, memory_order_release);
    while (atomic_load_explicit(&inward->written, memory_order_acquire) == taken) {}
    return inward->bytes + taken++ % SLOTS * size;
}

/* A byte ring in each direction and nothing else: no headers, no checks, no wake-ups.
 *
 * Bytes are copied in and copied out. Each side publishes its position once a stride.
 */

#include <stdatomic.h>
#include <string.h>

#include "segment.h"

#define CAPACITY (1 << 20)
#define STRIDE (32 << 10)

struct ring {
    _Alignas(128) _Atomic size_t written;
    _Alignas(128) _Atomic size_t taken;
    _Alignas(4096) uint8_t bytes[CAPACITY];
};

static struct ring *outward, *inward;
static size_t written, may_write, taken, may_take, piece;
static uint8_t *received;

static void prepare(int side) {
    struct ring *rings = map_segment(2 * sizeof *rings);
    outward = &rings[side], inward = &rings[!side];
    piece = size < STRIDE ? size : STRIDE;
    CHECK(STRIDE % piece == 0 && size % piece == 0);
    received = allocate(size);
}

int peer_listen(void) {
    prepare(0);
    return 0;
}

void peer_accept(void) {}

void peer_connect(int port) {
    prepare(1);
}

static void flush(void) {
    atomic_store_explicit(&outward->written, written, memory_order_release);
}

void peer_send(const uint8_t *message) {
    for (size_t at = 0; at < size; at += piece) {
        while (written == may_write)
            may_write = atomic_load_explicit(&outward->taken, memory_order_acquire) + CAPACITY;
        memcpy(outward->bytes + written % CAPACITY, message + at, piece);
        if ((written += piece) % STRIDE == 0) flush();
    }
}

const uint8_t *peer_receive(void) {
    for (size_t at = 0; at < size; at += piece) {
        if (taken == may_take) flush();
        while (taken == may_take)
            may_take = atomic_load_explicit(&inward->written, memory_order_acquire);
        memcpy(received + at, inward->bytes + taken % CAPACITY, piece);
        if ((taken += piece) % STRIDE == 0)
            atomic_store_explicit(&inward->taken, taken, memory_order_release);
    }
    return received;
}

/* One cache line that the sides pass back and forth. It carries round trips of 64 B only.
 *
 * A message's first byte is small, so its top bit can say who wrote the line last.
 */

#include <stdatomic.h>
#include <string.h>

#include "segment.h"

#define FROM_CONNECTOR 0x80

static struct line {
    _Atomic uint8_t first;
    uint8_t rest[63];
} *line;
static uint8_t mark, received[sizeof *line];

int peer_listen(void) {
    CHECK(size == sizeof *line);
    line = map_segment(sizeof *line);
    return 0;
}

void peer_accept(void) {}

void peer_connect(int port) {
    peer_listen();
    mark = FROM_CONNECTOR;
}

void peer_send(const uint8_t *message) {
    memcpy(line->rest, message + 1, sizeof line->rest);
    atomic_store_explicit(&line->first, message[0] | mark, memory_order_release);
}

const uint8_t *peer_receive(void) {
    uint8_t first;
    do first = atomic_load_explicit(&line->first, memory_order_acquire);
    while ((first & FROM_CONNECTOR) == mark);
    received[0] = first & ~FROM_CONNECTOR;
    memcpy(received + 1, line->rest, sizeof line->rest);
    return received;
}

/* One libfabric send for each message, on endpoint.h. A small message is injected. */

#define MOST_LENT 8

static size_t lent, arrived, taken;
static struct fi_cq_entry arrivals[BATCH];
static uint8_t *received;

static void post(uint8_t *buffer) {
    CHECK(!fi_recv(endpoint, buffer, size, NULL, FI_ADDR_UNSPEC, buffer));
}

/* Small messages should all find a buffer waiting. Large ones share one, which stays cached. */
static void prepare(void) {
    size_t depth = size < LARGE ? info->rx_attr->size / 2 : 1;
    uint8_t *buffers = allocate(depth * size);
    for (size_t index = 0; index < depth; index++) post(buffers + index * size);
}

void peer_send(const uint8_t *message) {
    bool injects = size <= info->tx_attr->inject_size;
    for (struct fi_cq_entry done[BATCH];; lent -= completions(sends, done)) {
        if (lent == MOST_LENT) continue;
        ssize_t status = injects ? fi_inject(endpoint, message, size, other())
                                 : fi_send(endpoint, message, size, NULL, other(), NULL);
        if (status == 0) break;
        CHECK(status == -FI_EAGAIN);
    }
    lent += !injects;
}

const uint8_t *peer_receive(void) {
    if (received) post(received);
    while (taken == arrived) taken = 0, arrived = completions(receives, arrivals);
    return received = arrivals[taken++].op_context;
}

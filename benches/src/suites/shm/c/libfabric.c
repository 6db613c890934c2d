/* libfabric's shm provider, on reliable datagram endpoints. A small message is injected. */

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <stdlib.h>
#include <string.h>

#include "peer.h"

#define BATCH 64
#define MOST_LENT 8

static struct fid_ep *endpoint;
static struct fid_cq *sends, *receives;
static struct fid_av *addresses;
static void *other_name;
static fi_addr_t other = FI_ADDR_NOTAVAIL;
static size_t inject_size, lent, arrived, taken;
static struct fi_cq_entry arrivals[BATCH];
static uint8_t *received;

static struct fi_info *describe(const char *side) {
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup("shm");
    CHECK(!fi_getinfo(FI_VERSION(1, 9), getenv("PEER_NAME"), side, FI_SOURCE, hints, &info));
    return info;
}

static void post(uint8_t *buffer) {
    CHECK(!fi_recv(endpoint, buffer, size, NULL, FI_ADDR_UNSPEC, buffer));
}

static void prepare(const char *this_side, const char *other_side) {
    struct fi_info *info = describe(this_side);
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_NONE};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL) && !fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.count = 2}, &addresses, NULL));
    CHECK(!fi_cq_open(domain, &queue, &sends, NULL) && !fi_cq_open(domain, &queue, &receives, NULL));
    CHECK(!fi_endpoint(domain, info, &endpoint, NULL) && !fi_ep_bind(endpoint, &addresses->fid, 0));
    CHECK(!fi_ep_bind(endpoint, &sends->fid, FI_TRANSMIT));
    CHECK(!fi_ep_bind(endpoint, &receives->fid, FI_RECV) && !fi_enable(endpoint));
    other_name = describe(other_side)->src_addr;
    inject_size = info->tx_attr->inject_size;

    /* Small messages should all find a buffer waiting. Large ones share one, which stays cached. */
    size_t depth = size < LARGE ? info->rx_attr->size / 2 : 1;
    uint8_t *buffers = allocate(depth * size);
    for (size_t index = 0; index < depth; index++) post(buffers + index * size);
}

int peer_listen(void) {
    prepare("0", "1");
    return 0;
}

void peer_accept(void) {}

void peer_connect(int port) {
    prepare("1", "0");
}

/* Reading a queue is also what makes the provider work. */
static size_t completions(struct fid_cq *queue, struct fi_cq_entry *entries) {
    ssize_t count = fi_cq_read(queue, entries, BATCH);
    CHECK(count > 0 || count == -FI_EAGAIN);
    return count > 0 ? count : 0;
}

void peer_send(const uint8_t *message) {
    /* Version 1.17 crashes later if it is given a name before that endpoint exists. */
    if (other == FI_ADDR_NOTAVAIL)
        CHECK(fi_av_insert(addresses, other_name, 1, &other, 0, NULL) == 1);
    for (struct fi_cq_entry done[BATCH];; lent -= completions(sends, done)) {
        if (lent == MOST_LENT) continue;
        ssize_t status = size <= inject_size ? fi_inject(endpoint, message, size, other)
                                             : fi_send(endpoint, message, size, NULL, other, NULL);
        if (status == 0) break;
        CHECK(status == -FI_EAGAIN);
    }
    lent += size > inject_size;
}

const uint8_t *peer_receive(void) {
    if (received) post(received);
    while (taken == arrived) taken = 0, arrived = completions(receives, arrivals);
    return received = arrivals[taken++].op_context;
}

/* An endpoint with one peer: connected on tcp, and a reliable datagram one if SHM is true. */

#include <arpa/inet.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "peer.h"

#define BATCH 64

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_ep *endpoint;
static struct fid_cq *sends, *receives;

/* Posts the first receives. */
static void prepare(void);

static struct fi_info *describe(const char *node, const char *service, uint64_t flags) {
    struct fi_info *hints = fi_allocinfo(), *found;
    hints->caps = CAPABILITIES;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
    hints->ep_attr->type = SHM ? FI_EP_RDM : FI_EP_MSG;
    hints->fabric_attr->prov_name = strdup(SHM ? "shm" : "tcp");
    CHECK(!fi_getinfo(FI_VERSION(1, 9), node, service, flags, hints, &found));
    return found;
}

static void open_fabric(struct fi_info *described) {
    info = described;
    CHECK(!fi_fabric(info->fabric_attr, &fabric, NULL));
}

static void open_queues(void) {
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_NONE};
    CHECK(!fi_domain(fabric, info, &domain, NULL));
    CHECK(!fi_cq_open(domain, &queue, &sends, NULL) && !fi_cq_open(domain, &queue, &receives, NULL));
}

static void open_endpoint(struct fid *addresses_or_events) {
    CHECK(!fi_endpoint(domain, info, &endpoint, NULL));
    CHECK(!fi_ep_bind(endpoint, addresses_or_events, 0));
    CHECK(!fi_ep_bind(endpoint, &sends->fid, FI_TRANSMIT));
    CHECK(!fi_ep_bind(endpoint, &receives->fid, FI_RECV) && !fi_enable(endpoint));
    prepare();
}

/* Reading a queue is also what makes the provider work. */
static size_t completions(struct fid_cq *queue, struct fi_cq_entry *entries) {
    ssize_t count = fi_cq_read(queue, entries, BATCH);
    /* A listener learns this way that the connector is done. */
    if (count == -FI_EAVAIL) _Exit(1);
    CHECK(count > 0 || count == -FI_EAGAIN);
    return count > 0 ? count : 0;
}

#if SHM

static struct fid_av *addresses;
static void *other_name;

static void open_side(const char *this_side, const char *other_side) {
    open_fabric(describe(getenv("PEER_NAME"), this_side, FI_SOURCE));
    open_queues();
    CHECK(!fi_av_open(domain, &(struct fi_av_attr){.count = 2}, &addresses, NULL));
    open_endpoint(&addresses->fid);
    other_name = describe(getenv("PEER_NAME"), other_side, FI_SOURCE)->src_addr;
}

int peer_listen(void) {
    open_side("0", "1");
    return 0;
}

void peer_accept(void) {}

void peer_connect(int port) {
    open_side("1", "0");
}

/* Version 1.17 crashes later if it is given a name before that endpoint exists. */
static fi_addr_t other(void) {
    static fi_addr_t known = FI_ADDR_NOTAVAIL;
    if (known == FI_ADDR_NOTAVAIL)
        CHECK(fi_av_insert(addresses, other_name, 1, &known, 0, NULL) == 1);
    return known;
}

#else

static struct fid_eq *events;

static void open_events(const char *port, uint64_t flags) {
    open_fabric(describe("127.0.0.1", port, flags));
    CHECK(!fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
}

static struct fi_info *await(uint32_t expected) {
    struct fi_eq_cm_entry entry;
    uint32_t event;
    CHECK(fi_eq_sread(events, &event, &entry, sizeof entry, 30000, 0) > 0 && event == expected);
    return entry.info;
}

int peer_listen(void) {
    struct fid_pep *listener;
    struct sockaddr_in bound;
    open_events("0", FI_SOURCE);
    CHECK(!fi_passive_ep(fabric, info, &listener, NULL) && !fi_pep_bind(listener, &events->fid, 0));
    CHECK(!fi_listen(listener) && !fi_getname(&listener->fid, &bound, &(size_t){sizeof bound}));
    return ntohs(bound.sin_port);
}

void peer_accept(void) {
    info = await(FI_CONNREQ);
    open_queues();
    open_endpoint(&events->fid);
    CHECK(!fi_accept(endpoint, NULL, 0));
    await(FI_CONNECTED);
}

void peer_connect(int port) {
    char service[8];
    snprintf(service, sizeof service, "%d", port);
    open_events(service, 0);
    open_queues();
    open_endpoint(&events->fid);
    CHECK(!fi_connect(endpoint, info->dest_addr, NULL, 0));
    await(FI_CONNECTED);
}

static fi_addr_t other(void) {
    return FI_ADDR_UNSPEC;
}

#endif

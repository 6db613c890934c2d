/* A stream of RMA reads, or of writes if WRITES is true, on endpoint.h. It has the command line
 * of loops.c. Every read lands in the same buffer, which stays cached. */

#include <time.h>

#define UNDER_WAY 4

static struct { uint64_t key, address; } window;

void fail(const char *what) {
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void prepare(void) {
    CHECK(!fi_recv(endpoint, &window, sizeof window, NULL, FI_ADDR_UNSPEC, NULL));
}

static void say_window(void) {
    struct fi_cq_entry done[BATCH];
    while (fi_inject(endpoint, &window, sizeof window, other()) == -FI_EAGAIN) completions(sends, done);
}

static void hear_window(void) {
    for (struct fi_cq_entry done[BATCH]; !completions(receives, done);) {}
}

static void serve(uint8_t *memory, size_t bytes) {
    struct fid_mr *region;
    printf("%d\n", peer_listen());
    fflush(stdout);
    peer_accept();
    hear_window();
    CHECK(!fi_mr_reg(domain, memory, bytes, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
    window.key = fi_mr_key(region);
    window.address = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0;
    say_window();
    /* The benchmark kills this process once the connector has reported. */
    for (;;) hear_window();
}

/* Transfers for `duration`, and at least once. Returns how many there were in a second. */
static double transfer(bool writes, uint8_t *memory, size_t bytes, double duration) {
    struct fi_msg_rma request = {
        &(struct iovec){memory, bytes}, NULL, 1, other(),
        &(struct fi_rma_iov){window.address, bytes, window.key}, 1};
    struct fi_cq_entry done[BATCH];
    size_t started = 0, finished = 0;
    double start = now();
    for (bool goes_on = true; goes_on || finished < started; finished += completions(sends, done)) {
        goes_on = !started || now() < start + duration;
        if (!goes_on || started == finished + UNDER_WAY) continue;
        ssize_t status = writes ? fi_writemsg(endpoint, &request, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                                : fi_readmsg(endpoint, &request, FI_COMPLETION);
        CHECK(status == 0 || status == -FI_EAGAIN);
        started += status == 0;
    }
    return finished / (now() - start);
}

int main(int count, char **arguments) {
    size_t bytes = strtoul(arguments[2], NULL, 10);
    uint8_t *sent = aligned_alloc(4096, bytes), *read = aligned_alloc(4096, bytes);
    for (size_t at = 0; at < bytes; at++) sent[at] = at % 251, read[at] = 0;
    if (count == 4) serve(read, bytes);

    double duration = atof(arguments[5]);
    peer_connect(atoi(arguments[4]));
    say_window();
    hear_window();
    transfer(true, sent, bytes, duration / 10);
    double rate = transfer(WRITES, WRITES ? sent : read, bytes, duration);
    transfer(false, read, bytes, 0);
    CHECK(!memcmp(sent, read, bytes));
    printf("{\"messages_per_second\":%f}\n", rate);
    fflush(stdout);
    _Exit(0);
}

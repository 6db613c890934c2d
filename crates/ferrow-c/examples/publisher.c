// Publishes 100 frames of 1 MiB, once so many subscribers have come. On shared memory, all of them
// read the one buffer that this fills.
//
//     publisher ADDRESS SUBSCRIBERS

#include <ferrow.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FRAMES = 100, FRAME_BYTES = 1 << 20, FOREVER = -1 };

static void check(ferrow_status status) {
    if (status != FERROW_OK) {
        fprintf(stderr, "error: %s\n", ferrow_last_error());
        exit(1);
    }
}

int main(int count, char **arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: publisher ADDRESS SUBSCRIBERS\n");
        return 2;
    }
    ferrow_endpoint *endpoint;
    ferrow_publisher *publisher;
    check(ferrow_endpoint_new(getenv("FERROW_SECRET"), &endpoint));
    check(ferrow_publisher_new(endpoint, &publisher));
    check(ferrow_listen(endpoint, arguments[1], NULL, 0));
    check(ferrow_wait_for_subscribers(publisher, strtoul(arguments[2], NULL, 10), 60 * 1000));

    for (int number = 0; number < FRAMES; number++) {
        ferrow_loan *loan;
        check(ferrow_loan_new(endpoint, FRAME_BYTES, &loan));
        memset(ferrow_loan_data(loan), number, FRAME_BYTES);
        ferrow_message *frame = ferrow_loan_into_message(loan, number);
        check(ferrow_publish(publisher, "frames/left", frame, FOREVER));
        ferrow_message_free(frame);
    }
    ferrow_publisher_free(publisher);
    ferrow_endpoint_free(endpoint);
    return 0;
}

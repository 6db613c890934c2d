// Usage: transports ADDRESS. Both sides are in this process, and the server is in a poll(2) loop.

#include <poll.h>

#include "check.h"

static ferrow_event next_event(ferrow_endpoint *endpoint, ferrow_event_kind kind) {
    struct pollfd watched = {.fd = ferrow_endpoint_descriptor(endpoint), .events = POLLIN};
    ferrow_event event;
    ferrow_status status;
    while ((status = ferrow_next_event(endpoint, 0, &event)) == FERROW_TIMED_OUT) {
        CHECK(!event.connection && !event.message);
        CHECK(poll(&watched, 1, AMPLE) == 1);
    }
    CHECK(status == FERROW_OK && event.kind == kind);
    return event;
}

static void check_messages(ferrow_endpoint *server, ferrow_connection *dialled) {
    for (uint64_t tag = 0; tag < 1000; tag++) {
        OK(ferrow_send(dialled, tag, "hello", tag % 6, AMPLE));
        ferrow_event event = next_event(server, FERROW_EVENT_MESSAGE);
        OK(ferrow_send_message(event.connection, event.message, AMPLE));
        ferrow_message_free(event.message);
        ferrow_connection_free(event.connection);

        ferrow_message *echo;
        OK(ferrow_recv(dialled, AMPLE, &echo));
        CHECK(ferrow_message_tag(echo) == tag && ferrow_message_size(echo) == tag % 6);
        CHECK(memcmp(ferrow_message_data(echo), "hello", tag % 6) == 0);
        ferrow_message_free(echo);
    }
}

// It returns the message, to be read after everything else has been freed.
static ferrow_message *check_loan(ferrow_endpoint *server, ferrow_connection *accepted, ferrow_connection *dialled) {
    ferrow_message *received;
    FAILS(ferrow_recv_in_place(dialled, 0, &received), FERROW_TIMED_OUT, "timed out");
    CHECK(received == NULL);
    ferrow_loan *loan;
    OK(ferrow_loan_new(server, 1 << 20, &loan));
    memset(ferrow_loan_data(loan), 42, 1 << 20);
    ferrow_message *lent = ferrow_loan_into_message(loan, 7);
    OK(ferrow_send_message(accepted, lent, AMPLE));
    ferrow_message_free(lent);
    OK(ferrow_recv_in_place(dialled, AMPLE, &received));
    return received;
}

static void check_rma(ferrow_endpoint *server, ferrow_connection *dialled) {
    ferrow_region *region;
    ferrow_message *read;
    OK(ferrow_region_new(server, 100, true, &region));
    ferrow_region_handle handle = ferrow_region_get_handle(region);
    memcpy(ferrow_region_data(region), "abcdef", 6);
    OK(ferrow_write(dialled, &handle, 2, "XY", 2));
    OK(ferrow_read(dialled, &handle, 1, 4, &read));
    CHECK(memcmp(ferrow_message_data(read), "bXYe", 4) == 0);
    ferrow_message_free(read);
    CHECK(ferrow_read(dialled, &handle, 99, 2, &read) == FERROW_INVALID);
    ferrow_region_free(region);
    CHECK(ferrow_write(dialled, &handle, 0, "Z", 1) == FERROW_INVALID);
}

static void check_mistakes(ferrow_endpoint *endpoint, ferrow_connection *connection) {
    ferrow_connection *none;
    ferrow_loan *loan;
    FAILS(ferrow_send(NULL, 0, "", 0, 0), FERROW_INVALID, "connection is NULL");
    FAILS(ferrow_send(connection, 0, NULL, 1, 0), FERROW_INVALID, "NULL");
    FAILS(ferrow_send(connection, 0, "", SIZE_MAX, 0), FERROW_INVALID, "impossibly long");
    FAILS(ferrow_recv(connection, 0, NULL), FERROW_INVALID, "NULL");
    FAILS(ferrow_connect(endpoint, "nowhere", 0, &none), FERROW_INVALID, "scheme");
    FAILS(ferrow_connect(endpoint, "tcp://\xff", 0, &none), FERROW_INVALID, "UTF-8");
    FAILS(ferrow_connect(endpoint, "unix:///nonexistent/a", AMPLE, &none), FERROW_ENDED, "cannot connect");
    FAILS(ferrow_loan_new(endpoint, SIZE_MAX, &loan), FERROW_INVALID, "loan");
    ferrow_connection_free(NULL);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    ferrow_endpoint *server, *client;
    ferrow_connection *dialled;
    char address[256];
    OK(ferrow_endpoint_new(NULL, &server));
    OK(ferrow_endpoint_new(NULL, &client));
    OK(ferrow_listen(server, arguments[1], address, sizeof address));
    OK(ferrow_connect(client, address, AMPLE, &dialled));
    ferrow_connection *accepted = next_event(server, FERROW_EVENT_CONNECTED).connection;

    check_messages(server, dialled);
    ferrow_message *kept = check_loan(server, accepted, dialled), *none;
    check_rma(server, dialled);
    check_mistakes(client, dialled);

    ferrow_endpoint_free(client);
    OK(ferrow_close(dialled, AMPLE));
    ferrow_connection_free(dialled);
    ferrow_connection *ended = next_event(server, FERROW_EVENT_ENDED).connection;
    CHECK(ferrow_connection_id(ended) == ferrow_connection_id(accepted));
    FAILS(ferrow_recv(ended, 0, &none), FERROW_CLOSED, "closed");
    ferrow_connection_free(ended);
    ferrow_connection_free(accepted);
    ferrow_endpoint_free(server);

    CHECK(ferrow_message_size(kept) == 1 << 20 && ((const char *)ferrow_message_data(kept))[(1 << 20) - 1] == 42);
    ferrow_message_free(kept);
    return 0;
}

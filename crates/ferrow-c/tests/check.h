#include <ferrow.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AMPLE 100000
#define CHECK(claim) \
    ((claim) ? (void)0 : (fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #claim, ferrow_last_error()), exit(1)))
#define OK(call) CHECK((call) == FERROW_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(ferrow_last_error(), words))

// Reads the local server's cache "squares", whose row `id` is the 32-bit numbers id and id * id.

#include <array>
#include <memory>

#include "check.h"

int main() {
    ferrow_cache *opened;
    FAILS(ferrow_cache_open(nullptr, nullptr, "cubes", nullptr, &opened), FERROW_NOT_FOUND, "cubes");
    OK(ferrow_cache_open(nullptr, nullptr, "squares", nullptr, &opened));
    std::unique_ptr<ferrow_cache, void (*)(ferrow_cache *)> cache(opened, ferrow_cache_free);

    uint64_t rows;
    OK(ferrow_cache_rows(cache.get(), &rows));
    CHECK(rows == 10);

    std::array<uint64_t, 3> ids{9, 2, 10};
    std::array<int32_t, 4> batch{};
    size_t size;
    OK(ferrow_cache_gather(cache.get(), ids.data(), 2, batch.data(), sizeof batch, &size));
    CHECK(size == sizeof batch && batch == (std::array<int32_t, 4>{9, 81, 2, 4}));
    CHECK(ferrow_cache_gather(cache.get(), ids.data(), 2, batch.data(), 15, nullptr) == FERROW_INVALID);
    FAILS(ferrow_cache_gather(cache.get(), &ids[2], 1, batch.data(), 16, nullptr), FERROW_NOT_FOUND, "10");

    ferrow_row *row;
    OK(ferrow_cache_get(cache.get(), 7, &row));
    cache.reset();
    CHECK(static_cast<const int32_t *>(ferrow_row_data(row, "data", &size))[1] == 49 && size == 8);
    CHECK(ferrow_row_data(row, "label", &size) == nullptr && size == 0);
    ferrow_row_free(row);
}

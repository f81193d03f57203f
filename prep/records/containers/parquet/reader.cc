#include <jansson.h>
extern "C" {
#include "prep/records/containers/parquet/reader.h"
}

#include <algorithm>
#include <arrow/c/bridge.h>
#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>
#include <parquet/file_reader.h>
#include <sys/mman.h>
#include <utility>

namespace
{

struct Footer : vl_parquet_footer {
    std::shared_ptr<parquet::FileMetaData> metadata;
    std::vector<vl_row_group_facts> facts;
};

/* One group's memory, up to a limit. Large buffers are mapped, so that they grow without a copy and go back
 * to the system with the group. From malloc, each thread's arena would keep what it once held. */
class GroupPool : public arrow::MemoryPool
{
  public:
    explicit GroupPool(int64_t max_bytes) : max_bytes(max_bytes)
    {
    }

    arrow::Status Allocate(int64_t size, int64_t alignment, uint8_t **out) override
    {
        ARROW_RETURN_NOT_OK(admit(size));
        if (size < mapped_from)
            return small->Allocate(size, alignment, out);
        return take(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size,
                    out);
    }

    arrow::Status Reallocate(int64_t old_size, int64_t size, int64_t alignment, uint8_t **buffer) override
    {
        if (old_size >= mapped_from && size >= mapped_from) {
            ARROW_RETURN_NOT_OK(admit(size - old_size));
            return take(mremap(*buffer, old_size, size, MREMAP_MAYMOVE), size, buffer);
        }
        uint8_t *moved;
        ARROW_RETURN_NOT_OK(Allocate(size, alignment, &moved));
        std::copy_n(*buffer, std::min(old_size, size), moved);
        Free(std::exchange(*buffer, moved), old_size, alignment);
        return arrow::Status::OK();
    }

    void Free(uint8_t *buffer, int64_t size, int64_t alignment) override
    {
        bytes -= size;
        if (size < mapped_from)
            small->Free(buffer, size, alignment);
        else
            munmap(buffer, size);
    }

    int64_t bytes_allocated() const override
    {
        return bytes;
    }
    int64_t total_bytes_allocated() const override
    {
        return bytes;
    }
    int64_t num_allocations() const override
    {
        return 0;
    }
    std::string backend_name() const override
    {
        return "mmap";
    }

  private:
    static constexpr int64_t mapped_from = 1 << 20;
    arrow::MemoryPool *small = arrow::system_memory_pool();
    int64_t max_bytes, bytes = 0;

    arrow::Status admit(int64_t more)
    {
        if (more > max_bytes - bytes)
            return arrow::Status::CapacityError("over the limit");
        bytes += more;
        return arrow::Status::OK();
    }

    static arrow::Status take(void *mapping, int64_t size, uint8_t **out)
    {
        if (mapping == MAP_FAILED)
            return arrow::Status::OutOfMemory("no memory is left");
        madvise(mapping, size, MADV_HUGEPAGE);
        *out = static_cast<uint8_t *>(mapping);
        return arrow::Status::OK();
    }
};

struct Group : vl_row_group {
    GroupPool pool;
    std::vector<ArrowArray> arrays;

    explicit Group(int64_t max_bytes) : vl_row_group{}, pool(max_bytes)
    {
    }
    ~Group()
    {
        for (ArrowArray &array : arrays)
            array.release(&array);
        if (schema.release)
            schema.release(&schema);
    }
};

/* Arrow calls damage an I/O error too, but only the system's errors carry a detail, their errno. */
vl_status explain(const arrow::Status &status, vl_error *err)
{
    if (status.IsOutOfMemory())
        return vl_fail(err, VL_FAILED, "out of memory; lower --shuffle_window_mib");
    if (status.IsCapacityError())
        return vl_fail(err, VL_BAD_DATA, "it unpacks to far more than it says, like a decompression bomb");
    std::string text = status.detail() ? status.ToStringWithoutContextLines() : status.message();
    vl_status kind = status.IsIOError() && status.detail() ? VL_IO : VL_BAD_DATA;
    return vl_fail(err, kind, "%s: %s", kind == VL_IO ? "cannot read" : "it is cut off or damaged",
                   text.substr(0, text.find('\n')).c_str());
}

template <typename Work> vl_status guarded(vl_error *err, Work work)
{
    try {
        work();
        return VL_OK;
    } catch (const parquet::ParquetStatusException &fault) {
        return explain(fault.status(), err);
    } catch (const std::exception &fault) {
        return explain(arrow::Status::Invalid(fault.what()), err);
    }
}

std::unique_ptr<parquet::ParquetFileReader> open_file(int fd, arrow::MemoryPool *pool,
                                                      std::shared_ptr<parquet::FileMetaData> metadata)
{
    parquet::ReaderProperties properties(pool);
    properties.enable_buffered_stream(); /* a page at a time, not a whole column beside its decoded form */
    properties.set_page_checksum_verification(true);
    PARQUET_ASSIGN_OR_THROW(auto file, arrow::io::ReadableFile::Open(fd, pool));
    return parquet::ParquetFileReader::Open(file, properties, std::move(metadata));
}

int64_t add_within_bounds(int64_t sum, int64_t more)
{
    constexpr int64_t most = int64_t{1} << 50;
    return std::min(sum + std::clamp<int64_t>(more, 0, most), most);
}

vl_row_group_facts describe(const parquet::RowGroupMetaData &group, int64_t first_row)
{
    vl_row_group_facts facts = {first_row, add_within_bounds(0, group.num_rows())};
    for (int i = 0; i < group.num_columns(); i++) {
        auto column = group.ColumnChunk(i);
        facts.values = add_within_bounds(facts.values, column->num_values());
        facts.stored_bytes = add_within_bounds(facts.stored_bytes, column->total_compressed_size());
        facts.unpacked_bytes = add_within_bounds(facts.unpacked_bytes, column->total_uncompressed_size());
    }
    return facts;
}

/* Batches are large enough to be mapped, and stay far from Arrow's limit of 2 GiB. */
int64_t batch_rows(const vl_row_group_facts &facts)
{
    constexpr int64_t batch_bytes = 128 << 20, most_rows = 1 << 16;
    return std::clamp<int64_t>(batch_bytes * facts.rows / std::max<int64_t>(facts.unpacked_bytes, 1), 1,
                               most_rows);
}

void decode(int fd, const Footer &footer, int32_t number, Group &group)
{
    const vl_row_group_facts &facts = footer.facts[number];
    parquet::ArrowReaderProperties properties(/* use_threads */ false);
    properties.set_pre_buffer(false);
    properties.set_arrow_extensions_enabled(true);
    properties.set_batch_size(batch_rows(facts));
    PARQUET_ASSIGN_OR_THROW(auto reader,
                            parquet::arrow::FileReader::Make(
                                &group.pool, open_file(fd, &group.pool, footer.metadata), properties));
    PARQUET_ASSIGN_OR_THROW(auto batches, reader->GetRecordBatchReader({number}));
    PARQUET_THROW_NOT_OK(arrow::ExportSchema(*batches->schema(), &group.schema));
    int64_t rows = 0;
    for (;;) {
        PARQUET_ASSIGN_OR_THROW(auto batch, batches->Next());
        if (!batch)
            break;
        ArrowArray array;
        PARQUET_THROW_NOT_OK(batch->Validate());
        PARQUET_THROW_NOT_OK(arrow::ExportRecordBatch(*batch, &array));
        group.arrays.push_back(array);
        rows += array.length;
    }
    if (rows != facts.rows)
        throw parquet::ParquetException("it holds ", rows, " rows, and the footer says ", facts.rows);
    group.batches = group.arrays.data();
    group.batch_count = group.arrays.size();
}

} // namespace

vl_status vl_arrow_read_footer(int fd, vl_parquet_footer **out, vl_error *err)
{
    return guarded(err, [&] {
        constexpr int64_t growth_in_memory = 8;
        auto footer = std::make_unique<Footer>();
        footer->metadata = open_file(fd, arrow::system_memory_pool(), nullptr)->metadata();
        int64_t rows = 0;
        for (int i = 0; i < footer->metadata->num_row_groups(); i++) {
            footer->facts.push_back(describe(*footer->metadata->RowGroup(i), rows));
            rows = add_within_bounds(rows, footer->facts.back().rows);
        }
        footer->group_count = footer->metadata->num_row_groups();
        footer->groups = footer->facts.data();
        footer->bytes = growth_in_memory * footer->metadata->size();
        *out = footer.release();
    });
}

void vl_arrow_free_footer(void *footer)
{
    delete static_cast<Footer *>(static_cast<vl_parquet_footer *>(footer));
}

vl_status vl_arrow_read_group(int fd, const vl_parquet_footer *footer, int32_t number, int64_t max_bytes,
                              vl_row_group **out, vl_error *err)
{
    return guarded(err, [&] {
        auto group = std::make_unique<Group>(max_bytes);
        decode(fd, *static_cast<const Footer *>(footer), number, *group);
        *out = group.release();
    });
}

void vl_arrow_free_group(void *group)
{
    delete static_cast<Group *>(static_cast<vl_row_group *>(group));
}

#include "shared/options/groups/service.h"

#define FIELD(name) offsetof(vl_service_options, name)

// clang-format off
static const vl_option rows[] = {
    {"prep", VL_LIST, FIELD(prep), .help = "Addresses of running prep hosts; without them the trainer starts its own"},
    {"prep_timeout", VL_FLOAT, FIELD(prep_timeout), "600", .min = 0.1, .help = "Save and exit after this many seconds without a host that serves"},
    {"prep_silence", VL_FLOAT, FIELD(prep_silence), "10", .min = 0.1, .help = "Ask elsewhere when a host has not answered for this many seconds"},
    {"prefetch_mib", VL_INT, FIELD(prefetch_mib), "1024", .min = 1, .max = 1 << 20, .help = "Memory for the packs that each rank pulls ahead, and on a prep host for those that wait for each connection"},

    {"bind", VL_TEXT, FIELD(bind), "tcp://127.0.0.1:5555", .help = "Where to serve; a port of * takes a free one. Beyond loopback it needs --keys or --insecure"},
    {"keys", VL_PATH, FIELD(keys), .help = "The folder that `vltune-prep keygen` wrote; encrypts, and admits only the clients listed there"},
    {"insecure", VL_SWITCH, FIELD(insecure), "false", .help = "Use an address beyond loopback without keys: whoever reaches it can read the data"},
    {"decode_log", VL_PATH, FIELD(decode_log), .help = "Append a line to this file for every sample prepared: split, epoch, place in the epoch, record"},
    {"parent_fd", VL_INT, FIELD(parent_fd), "-1", .min = -1, .max = 1 << 20, .help = "Set by the trainer for its child: serve until this socket closes, and report errors to it"},
    {"flags_fd", VL_INT, FIELD(flags_fd), "-1", .min = -1, .max = 1 << 20, .help = "Set by the trainer for its child: a file of the flags that are too long for a command line"},

    {"lmdb", VL_PATH, FIELD(lmdb), .help = "The cache's folder; takes the place of the data flags once it is built"},
    {"shard", VL_TEXT, FIELD(shard), "0/1", .help = "Build only part I/N of the cache, with I counted from 0"},
    {"cache_pixels", VL_CHOICE, FIELD(cache_pixels), "raw", .choices = "raw|jpeg", .help = "How the cache holds pixels; jpeg is smaller, and lossy"},
    {"cache_file_mib", VL_FLOAT, FIELD(cache_file_mib), .max = 1 << 20, .help = "The samples in one file of the cache, before compression; by default a 64th of all, from 8 to 4096 MiB"},
    {"cache_scratch", VL_PATH, FIELD(cache_scratch), .help = "A local folder to write each file of the cache in before it is copied; on a network file system the default is $TMPDIR"},
};
// clang-format on

const vl_option_group vl_service_group = {rows, VL_COUNT(rows)};

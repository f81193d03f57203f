/* A reader knows one format of data files. To add one, write its file in formats/ and list it in reader.c. */
#pragma once

#include "prep/records/container.h"
#include "prep/records/conversation.h"
#include "shared/options/groups/data.h"

/* What a reader has at hand for each record. */
typedef struct {
    const vl_data_options *options;
    const vl_data_file *file;
    const void *state; /* from `open` */
} vl_reading;

/* Only `name` and `read` are required. */
typedef struct {
    const char *name;
    /* Fills the conversation from its `record`. Called from any thread. Messages do not name the place. */
    vl_status (*read)(const vl_reading *reading, vl_conversation *conversation, vl_error *err);

    const vl_container *container; /* if content cannot tell it */
    /* In place of vl_list_named_files(). Training files come before evaluation files. */
    vl_status (*list_files)(const vl_data_options *options, vl_data_files *files, vl_error *err);
    /* For what all records share, such as a table to join them with. Companion files are not yet open. */
    vl_status (*open)(const vl_data_options *options, vl_data_files *files, void **state, vl_error *err);
    void (*close)(void *state);
    /* Whether what lies at `span` is a record at all. */
    bool (*is_record)(const vl_reading *reading, vl_record_span span);
    /* A relative path that exists from the working folder goes before the one in the media folder. */
    bool tries_paths_as_given;
} vl_reader;

extern const vl_reader vl_chat_reader, vl_mplug_owl_reader, vl_aguvis_reader, vl_streaming_vlm_reader,
    vl_olmocr_reader, vl_qwen_vl_finetune_reader, vl_llama_factory_reader, vl_ms_swift_reader;

vl_status vl_reader_find(const char *name, const vl_reader **out, vl_error *err);

/* The files of --data_path and --eval_path, with their weights and media folders. */
vl_status vl_list_named_files(const vl_data_options *options, vl_data_files *files, vl_error *err);

/* The medium that a record of `file` refers to. The caller frees its location. */
vl_source vl_reader_locate(const vl_reader *reader, const vl_data_file *file, vl_source reference);

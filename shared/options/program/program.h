/* A program is a table of commands. This reads its command line, and writes its help. */
#pragma once

#include "shared/options/settings.h"

/* The topics of all commands that prepare samples. */
#define VL_SAMPLE_TOPICS "model|data|templates|images|video|formats"

typedef struct {
    const char *name; /* "" for what runs when no command is named */
    const char *summary;
    vl_status (*run)(vl_settings *settings, vl_error *err);
    const char *topics;   /* those of topics.c whose options it uses: "model|data" */
    const char *options;  /* single options that it uses beside those: "record|html" */
    const char *common;   /* those that the short help shows, in its order; NULL shows all */
    const char *example;  /* its flags; a line end starts another example */
    const char *required; /* "model_name_or_path|output_dir" */
    const char *operand;  /* the option that a word without a flag sets, if any */
    const char *implies;  /* a switch that is on by default here, if any */
    /* Finds the model that the flags leave unsaid, before `required` is checked. May be NULL. */
    vl_status (*find_model)(vl_settings *settings, vl_error *err);
} vl_command;

typedef struct {
    const char *name, *summary;
    const char *back_ends; /* for --version */
    const vl_command *commands;
    size_t count;
} vl_program;

/* Reads flags, on top of the file that --config names. `arguments` holds no program or command name. */
vl_status vl_settings_parse(vl_settings *settings, int count, char *const *arguments, vl_error *err);

/* Runs the command that the arguments name, prints its error if it fails, and returns the exit status. */
int vl_program_main(const vl_program *program, int argc, char **argv);

#include "train/remote/wandb.h"

#include "shared/base/log.h"
#include "shared/files/files.h"
#include "train/checkpoint/folder.h"

#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PARTING_SECONDS = 60 };

struct vl_wandb {
    pid_t pid;
    int input; /* the script ends when this closes, so also when the trainer is killed */
};

/* The script would make the id too, but perhaps later than the first checkpoint, which must have it. */
static void make_run_id(const char *folder)
{
    uint64_t unique = 0;
    VL_ASSERT(getentropy(&unique, sizeof unique) == 0);
    char *path = vl_path_join(folder, VL_WANDB_ID_FILE), *drawn = vl_format("%016" PRIx64, unique);
    const char *id = vl_environment("WANDB_RUN_ID", drawn);
    vl_error err;
    if (!vl_is_file(path) && vl_file_write(path, id, strlen(id), &err) != VL_OK)
        vl_warn("%s", err.message);
    free(drawn);
    free(path);
}

vl_wandb *vl_wandb_start(const vl_training_options *options)
{
    int ends[2];
    if (vl_strings_find(&options->report_to, "wandb") < 0 || pipe2(ends, O_CLOEXEC) != 0)
        return NULL;
    make_run_id(options->output_dir);
    char *script = vl_path_beside_program("vltune-wandb");
    char *name = vl_format("--name=%s", options->run_name ? options->run_name : "");
    char *words[] = {script, "--follow", name, "--", options->output_dir, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    vl_wandb wandb = {.input = ends[1]};
    int fault = posix_spawn(&wandb.pid, script, &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[0]);
    if (fault) {
        vl_warn("%s: cannot start it: %s; nothing goes to wandb", script, strerror(fault));
        close(ends[1]);
    }
    free(name);
    free(script);
    return fault ? NULL : vl_duplicate(&wandb, sizeof wandb);
}

void vl_wandb_finish(vl_wandb *wandb)
{
    if (!wandb)
        return;
    close(wandb->input);
    double deadline = vl_seconds() + PARTING_SECONDS;
    while (waitpid(wandb->pid, NULL, WNOHANG) == 0 && vl_seconds() < deadline)
        vl_sleep_ms(20);
    free(wandb);
}

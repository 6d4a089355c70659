#include "app/base/terminal.h"
#include "app/cli/commands.h"
#include "app/jobs/output.h"

#include <signal.h>

enum {
    ALL_DONE = 0,
    SOMETHING_FAILED = 1,
    WRONG_USAGE = 2
};

static bool run(const options *flags, isb_error *err)
{
    if (flags->help) {
        print_help(flags->job.command);
        return true;
    }
    if (flags->version) {
        printf("isobatch %s (numerics version %d)\n", isb_version(), isb_numerics_version());
        return true;
    }
    catch_interruptions();
    if (flags->quiet)
        silence_progress();
    if (flags->job.command == SERVE)
        return run_server(flags, err);
    if (flags->job.command == CONVERSE)
        return run_chat(flags, err);
    if (flags->job.command == VERIFY)
        return run_verify(flags, err);
    return flags->job.command == BENCH ? run_bench(flags, err) : run_requests(&flags->job, err);
}

int main(int argc, char **argv)
{
    options flags;
    isb_error err = {ISB_OK, ""};
    int status = ALL_DONE;
    if (!parse_options(argc, argv, &flags, &err)) {
        report("%s\nTry 'isobatch --help'.", err.message);
        status = WRONG_USAGE;
    } else if (!run(&flags, &err) || !flush_output(stdout, &flags.job, &err)) {
        if (err.message[0])
            report("%s", err.message);
        status = SOMETHING_FAILED;
    }
    clear_progress();
    release_options(&flags);
    /* Dying of the signal tells a calling shell to stop too. */
    if (interruption())
        raise(interruption());
    return status;
}

/* The serve command: sets the server up, runs it until a signal has drained it, and takes it down.
 */
#include "app/base/terminal.h"
#include "app/cli/commands.h"
#include "app/jobs/loaded.h"
#include "app/server/server.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>

static const int stopping_signals[] = {SIGTERM, SIGINT};

typedef struct running {
    server server;
    loaded_model loaded;
    struct event *mail, *signals[COUNT(stopping_signals)];
} running;

static void on_mail(evutil_socket_t bell, short events, void *own)
{
    (void)events;
    eventfd_t n_rings = 0;
    (void)eventfd_read(bell, &n_rings);
    if (deliver_mail(own))
        (void)eventfd_write(bell, 1);
}

static void on_signal(evutil_socket_t number, short events, void *argument)
{
    (void)number;
    (void)events;
    running *run = argument;
    for (size_t i = 0; i < COUNT(stopping_signals); i++) {
        event_del(run->signals[i]);
        (void)signal(stopping_signals[i], SIG_DFL);
    }
    report("finishing the requests in flight; another signal ends them");
    announce_stop(&run->server.team);
    drain_connections(&run->server.clients);
}

static bool watch_events(running *run, isb_error *err)
{
    struct event_base *base = run->server.clients.base;
    run->mail = event_new(base, run->server.team.to_network.bell, EV_READ | EV_PERSIST, on_mail,
                          &run->server);
    bool ok = run->mail && event_add(run->mail, NULL) == 0;
    for (size_t i = 0; ok && i < COUNT(stopping_signals); i++) {
        run->signals[i] = evsignal_new(base, stopping_signals[i], on_signal, run);
        ok = run->signals[i] && event_add(run->signals[i], NULL) == 0;
    }
    return ok || fail_memory(err);
}

/* The variable has one key on each line: no header could carry a key with a line end in it. */
static bool read_keys(access_rules *rules, const word_list *given, isb_error *err)
{
    for (size_t i = 0; i < given->n; i++)
        if (!add_key(rules, (isb_string){given->items[i], strlen(given->items[i])}, err))
            return false;
    const char *lines = given->n ? NULL : getenv("ISOBATCH_API_KEY");
    while (lines && (*lines || rules->n_keys == 0)) {
        lines += strspn(lines, "\r\n");
        size_t length = strcspn(lines, "\r\n");
        if (!add_key(rules, (isb_string){lines, length}, err))
            return false;
        lines += length + strspn(lines + length, "\r\n");
    }
    return true;
}

/* The port is taken first, so that a busy one is found before a long load. */
static bool set_up(running *run, const options *flags, isb_error *err)
{
    const serving_options *serving = &flags->serving;
    server *own = &run->server;
    own->is_quiet = flags->quiet;
    own->serves_trainer = serving->serves_trainer;
    own->start_time = time(NULL);
    own->access = (access_rules){
        .origins = serving->origins.items,
        .hosts = serving->hosts.items,
        .own_host = serving->host,
    };
    own->clients = (connections){
        .limits = {serving->max_connections, serving->max_body_bytes, serving->idle_seconds},
        .memory.max_bytes = (size_t)serving->max_held_bytes,
        .on_head = judge_head,
        .on_request = route_request,
        .on_gone = abandon_call,
        .user = own,
    };
    if (!read_keys(&own->access, &serving->api_keys, err))
        return false;
    if (own->serves_trainer && own->access.n_keys == 0)
        return fail(err, "--trainer-routes needs --api-key or ISOBATCH_API_KEY");
    if (!listen_on(&own->clients, serving->host, serving->port, err) ||
        !load_model(&run->loaded, &flags->job, NULL, err))
        return false;
    own->access.is_local = own->clients.is_local;
    request_context requests = run->loaded.requests;
    requests.date = flags->job.date;
    own->model = describe_served(flags->job.served_name, requests);
    engine_source source = {run->loaded.model, run->loaded.draft_model, &flags->job.loading,
                            &run->loaded.engine, run->loaded.share_bytes};
    return start_workers(&own->team, source, (uint64_t)serving->max_queue, err) &&
           watch_events(run, err);
}

static void take_down(running *run)
{
    for (size_t i = 0; i < COUNT(run->signals); i++)
        if (run->signals[i])
            event_free(run->signals[i]);
    if (run->mail)
        event_free(run->mail);
    release_connections(&run->server.clients);
    if (run->server.team.source.model) {
        stop_workers(&run->server.team);
        while (deliver_mail(&run->server)) {
        }
    }
    release_access(&run->server.access);
    unload_model(&run->loaded);
    free(run);
}

bool run_server(const options *flags, isb_error *err)
{
    running *run = calloc(1, sizeof *run);
    if (!run)
        return fail_memory(err);
    (void)signal(SIGPIPE, SIG_IGN);
    bool ok = set_up(run, flags, err);
#ifdef M_MMAP_THRESHOLD
    /* Left to adapt, glibc keeps for each thread the largest blocks that it has ever freed. */
    (void)mallopt(M_MMAP_THRESHOLD, 1 << 20);
#endif
    if (ok && !interruption()) {
        const server *own = &run->server;
        if (own->access.n_keys == 0 && !own->clients.is_local)
            report("there is no --api-key: anyone who can reach this machine can use the model");
        report("serving %s on %s at %s", own->model.name, run->loaded.info->device,
               own->clients.url);
        ok = event_base_dispatch(own->clients.base) == 0 || fail(err, "the event loop failed");
    }
    take_down(run);
    return ok;
}

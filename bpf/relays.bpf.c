/*
 * Finds the outside processes that a tree sends data to. Compiled after probes.bpf.c.
 *
 * A receiver that is waiting shows when it is woken. One that is busy is not woken, so the FIFO or
 * socket that takes the data is reported too, and the tracer looks for who holds it.
 */

#define S_IFIFO 0010000
#define S_IFSOCK 0140000
#define PIPEFS_MAGIC 0x50495045
#define PF_KTHREAD 0x200000
#define TASK_INTERRUPTIBLE 1
#define AF_UNIX 1
#define MAX_SUBSHELLS 4

struct contact {
    u64 sender_started, channel, receiver;
};

/* What has been reported. An entry that is evicted only causes a second report. */
BPF_TABLE("lru_hash", struct contact, u32, contacts, 8192);

static bool is_new_contact(struct member *who, u64 channel, u64 receiver)
{
    struct contact key = {who->started, channel, receiver};
    u32 unused = 0;
    return !contacts.lookup(&key) && !contacts.update(&key, &unused);
}

/* How far a pointer lies into the current task's stack. The verifier allows only numbers here. */
static u64 stack_offset(u64 pointer)
{
    return read_u64((u64)&pointer) - read_u64(bpf_get_current_task() + TASK_STACK);
}

/* Interrupts run on a stack of their own, and `ctx` lies on the present one. */
static bool is_in_interrupt(void *ctx)
{
    return stack_offset((u64)ctx) > stack_offset(registers());
}

static bool is_anonymous_pipe(u64 inode)
{
    return read_u32(read_u64(inode + INODE_SUPER) + SUPER_MAGIC) == PIPEFS_MAGIC;
}

/* The socket or named FIFO that the current call sends on, or 0. */
static u64 sending_file(struct member *who, int call)
{
    bool is_send = call == NR_sendto || call == NR_sendmsg || call == NR_sendmmsg ||
                   call == NR_connect;
    u64 file = is_send ? file_of(ARG(0)) : written_file(call);
    /* Whoever starts a run chooses where its output goes. */
    if (!file || file == who->streams[0] || file == who->streams[1])
        return 0;
    u64 inode = read_u64(file + FILE_INODE);
    u32 type = file_type(inode);
    return type == S_IFSOCK || (type == S_IFIFO && !is_anonymous_pipe(inode)) ? file : 0;
}

/* To open a FIFO for writing wakes a reader that waits in its own open. */
static bool opens_fifo_for(u64 task, int call)
{
    int flags = open_flags(call);
    if (flags == -1 || !(flags & O_ACCMODE))
        return false;
    int its_call = read_u32(read_u64(task + TASK_STACK) + stack_offset(registers()) + CALL_NUMBER);
    return its_call == NR_open || its_call == NR_openat || its_call == NR_openat2;
}

/* If the task's stdout is a pipe, find the ancestor that made it, as a shell does for `cat |`. */
static void find_pipeline(struct ContactRecord *record, u64 task)
{
    u64 output = file_in(task, 1);
    if (!is_anonymous_pipe(read_u64(output + FILE_INODE)))
        return;
#pragma nounroll
    for (int step = 0; step < MAX_SUBSHELLS; step++) {
        u64 parent = read_u64(task + TASK_PARENT);
        if (file_in(parent, 1) != output) {
            record->pipeline_parent = visible_pid(parent);
            record->pipeline_born = birth_time(task);
            return;
        }
        task = parent;
    }
}

int on_wake(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who || who->is_supervisor)
        return 0;
    u64 task = ctx->args[0];
    int call = current_call();
    u64 file = sending_file(who, call);
    if ((!file && !opens_fifo_for(task, call)) || is_in_interrupt(ctx))
        return 0;
    /* A task that waits for a lock, and not for data, can't be interrupted. */
    if (!(read_u32(task + TASK_STATE) & TASK_INTERRUPTIBLE) ||
        read_u32(task + TASK_FLAGS) & PF_KTHREAD)
        return 0;
    u32 key = read_u32(task + TASK_TGID);
    struct member *woken = members.lookup(&key);
    if (woken && woken->tree == who->tree && woken->started == start_time(task))
        return 0;
    struct ContactRecord record = {RECORD_CONTACT, who->tree, visible_pid(task)};
    record.channel = read_u64(read_u64(file + FILE_INODE) + INODE_NUMBER);
    if (!record.pid || !is_new_contact(who, record.channel, start_time(task)))
        return 0;
    record.at = bpf_ktime_get_boot_ns();
    bpf_probe_read_kernel(record.comm, sizeof(record.comm),
                          (void *)(read_u64(task + TASK_LEADER) + TASK_COMM));
    find_pipeline(&record, task);
    send(who->tree, &record, sizeof(record));
    return 0;
}

static void report_queue(struct member *who, u64 file, u64 queue)
{
    struct ContactRecord record = {RECORD_CONTACT, who->tree};
    record.channel = read_u64(read_u64(file + FILE_INODE) + INODE_NUMBER);
    record.queue = read_u64(queue + INODE_NUMBER);
    if (!record.queue || !is_new_contact(who, record.channel, record.queue))
        return;
    record.at = bpf_ktime_get_boot_ns();
    send(who->tree, &record, sizeof(record));
}

/* Pipes have no tracepoint, but a write to a named one sets its mtime. */
int on_fifo_dirty(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u64 inode = ctx->args[0];
    if (!who || file_type(inode) != S_IFIFO)
        return 0;
    u64 file = sending_file(who, current_call());
    if (file)
        report_queue(who, file, inode);
    return 0;
}

/* A socket has got data or a connection. */
int on_data_ready(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u64 theirs = ctx->args[0];
    u64 file = who && !who->is_supervisor ? sending_file(who, current_call()) : 0;
    if (!file)
        return 0;
    if ((u16)read_u32(theirs + SOCK_FAMILY) == AF_UNIX) {
        /* The ends of a socketpair have no address. */
        if (!read_u64(theirs + UNIX_ADDRESS))
            return 0;
    } else {
        /* Loopback delivers in an interrupt, so only the port says that the packet is ours. */
        u64 ours = read_u64(read_u64(file + FILE_PRIVATE) + SOCKET_SOCK);
        u16 port = __builtin_bswap16(read_u32(ours + SOCK_PEER_PORT));
        if (!port || port != (u16)read_u32(theirs + SOCK_PORT))
            return 0;
    }
    u64 their_file = read_u64(read_u64(theirs + SOCK_SOCKET) + SOCKET_FILE);
    report_queue(who, file, read_u64(their_file + FILE_INODE));
    return 0;
}

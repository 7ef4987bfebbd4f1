/*
 * Reports each change to any file, each connection and each signal, with its time. Compiled after
 * relays.bpf.c, and only for `explain` and --effects.
 *
 * It has a ring of its own, so what is lost here never bears on a verdict.
 */

#define AT_FDCWD (-100)
#define RENAME_NOREPLACE 1
#define RENAME_EXCHANGE 2
#define EINPROGRESS 115
#define SOCKADDR_BYTES 128

struct effect_scratch {
    struct EffectRecord record;
    char text[2 * PATH_BYTES + 256];
    volatile u64 used;
};

/* What one thread does to one file or socket. */
struct repetition {
    u64 thread, object;
};

BPF_RINGBUF_OUTPUT(effects, 4096);
BPF_ARRAY(lost_effects, u64, 1);
BPF_PERCPU_ARRAY(effect_scratches, struct effect_scratch, 1);
BPF_TABLE("lru_hash", u64, u64, opening_times, 16384);
BPF_TABLE("lru_hash", struct repetition, u32, repetitions, 16384);

static void send_effect(void *record, u64 size)
{
    u32 zero = 0;
    u64 *lost = lost_effects.lookup(&zero);
    if (effects.ringbuf_output(record, size, BPF_RB_NO_WAKEUP) && lost)
        __sync_fetch_and_add(lost, 1);
}

static bool is_repeated_too_often(u64 object)
{
    struct repetition key = {bpf_get_current_pid_tgid(), object};
    u32 first = 1, *count = repetitions.lookup(&key);
    if (!count)
        repetitions.update(&key, &first);
    return count && ++*count > MAX_REPEATS;
}

/* What a call names: an open file, or a path that starts at a folder's descriptor. */
struct target {
    u64 file, path;
    int folder;
    u32 op;
};

static void send_target(struct effect_scratch *scratch, struct target *target)
{
    u64 file = target->file, fs = read_u64(bpf_get_current_task() + TASK_FS);
    long length = read_user_string(scratch->text, PATH_BYTES, (void *)target->path);
    if (length <= 0) {
        scratch->text[0] = 0;
        length = 1;
    }
    scratch->used = length;
    if (!file && target->folder != AT_FDCWD)
        file = file_of(target->folder);
    if (scratch->text[0] != '/')
        add_path(scratch->text, &scratch->used,
                 read_u64(file ? file + FILE_DENTRY : fs + FS_CWD_DENTRY),
                 read_u64(file ? file + FILE_MOUNT : fs + FS_CWD_MOUNT));
    scratch->record.op = target->op;
    u64 used = scratch->used;
    if (used <= sizeof(scratch->text))
        send_effect(scratch, sizeof(scratch->record) + used);
}

/* Fills in a call that changes an open file. */
static void read_descriptor_call(struct target *target, int call, long result)
{
    int flags = open_flags(call);
    u64 file = 0;
    if (flags != -1) {
        file = file_of(result);
        bool is_new = read_u32(file + FILE_MODE) & FMODE_CREATED;
        target->op = is_new ? OP_CREATE : flags & O_TRUNC ? OP_TRUNCATE : OP_OPEN_WRITABLE;
        target->file = is_new || is_writable(file) ? file : 0;
        return;
    }
    if (is_write_call(call) && result) {
        file = written_file(call);
        target->op = OP_WRITE;
    } else if (call == NR_mmap && (ARG(3) & (MAP_SHARED | MAP_ANONYMOUS)) == MAP_SHARED) {
        file = is_writable(file_of(ARG(4))) ? file_of(ARG(4)) : 0;
        target->op = OP_POSSIBLE_WRITE;
    } else {
        target->op = call == NR_ftruncate                                ? OP_TRUNCATE
                     : call == NR_fallocate                              ? OP_ALTER
                     : call == NR_fchmod || call == NR_fchown            ? OP_METADATA
                     : call == NR_utimensat && !ARG(1) && sets_mtime(call) ? OP_TOUCH
                                                                         : 0;
        file = target->op ? file_of(ARG(0)) : 0;
    }
    target->file = file;
}

/* Fills in a call that takes paths. A rename or a link has two: the old name, then the new one. */
static void read_path_call(struct target *old, struct target *new, int call)
{
    u64 first = ARG(0), second = ARG(1), third = ARG(2);
    bool is_at = call == NR_renameat || call == NR_renameat2 || call == NR_linkat;
    if (is_move_call(call)) {
        bool is_link = call == NR_link || call == NR_linkat;
        u32 flags = call == NR_renameat2 ? ARG(4) : 0;
        *old = (struct target){0, is_at ? second : first, is_at ? first : AT_FDCWD};
        *new = (struct target){0, is_at ? ARG(3) : second, is_at ? third : AT_FDCWD};
        old->op = is_link ? OP_OPEN : flags & RENAME_EXCHANGE ? OP_REPLACE : OP_MOVE_OUT;
        new->op = is_link || flags & RENAME_NOREPLACE ? OP_MOVE_IN : OP_REPLACE;
    } else if (call == NR_symlink || call == NR_symlinkat) {
        is_at = call == NR_symlinkat;
        *new = (struct target){0, is_at ? third : second, is_at ? second : AT_FDCWD, OP_CREATE};
    } else {
        is_at = call == NR_unlinkat || call == NR_mkdirat || call == NR_mknodat ||
                call == NR_utimensat || call == NR_futimesat || call == NR_fchmodat ||
                call == NR_fchmodat2 || call == NR_fchownat;
        *new = (struct target){0, is_at ? second : first, is_at ? first : AT_FDCWD};
        if (is_unlink_call(call) || call == NR_rmdir)
            new->op = OP_DELETE;
        else if (call == NR_mkdir || call == NR_mkdirat || call == NR_mknod || call == NR_mknodat)
            new->op = OP_CREATE;
        else if (call == NR_truncate)
            new->op = OP_TRUNCATE;
        else if (sets_mtime(call))
            new->op = OP_TOUCH;
        else if (call == NR_chmod || call == NR_chown || call == NR_lchown || is_at)
            new->op = OP_METADATA;
    }
}

/* Sends the address that a call has bound, connected or sent to. False for any other call. */
static bool send_address(struct effect_scratch *scratch, int call)
{
    u64 address = ARG(1), size = (u32)ARG(2);
    if (call == NR_sendto) {
        address = ARG(4);
        size = (u32)ARG(5);
    } else if (call == NR_sendmsg || call == NR_sendmmsg) {
        size = (u32)read_user_u64(address + 8);
        address = read_user_u64(address);
    } else if (call != NR_connect && call != NR_bind) {
        return false;
    }
    u64 socket = read_u64(file_of(ARG(0)) + FILE_PRIVATE);
    scratch->used = size;
    size = scratch->used;
    if (size > SOCKADDR_BYTES || read_user(scratch->text, size, (void *)address) || !address ||
        is_repeated_too_often(socket))
        return true;
    scratch->record.type = call == NR_bind ? RECORD_BIND : RECORD_CONNECT;
    scratch->record.number = (u16)read_u32(read_u64(socket + SOCKET_SOCK) + SOCK_PORT);
    send_effect(scratch, sizeof(scratch->record) + size);
    return true;
}

int on_effect(struct bpf_raw_tracepoint_args *ctx)
{
    u32 zero = 0;
    long result = ctx->args[1];
    struct member *who = current_member();
    struct effect_scratch *scratch = effect_scratches.lookup(&zero);
    if (!who || who->is_supervisor || !scratch || (result < 0 && result != -EINPROGRESS))
        return 0;
    int call = current_call();
    u64 now = bpf_ktime_get_ns();
    scratch->record = (struct EffectRecord){RECORD_CHANGE, who->tree, who->pid, 0, now};
    if (send_address(scratch, call))
        return 0;
    struct target old = {}, new = {};
    read_descriptor_call(&new, call, result);
    if (!new.op) {
        read_path_call(&old, &new, call);
    } else {
        u64 file = new.file, inode = read_u64(file + FILE_INODE);
        struct FileKey key;
        identify(&key, inode);
        if (file_type(inode) != S_IFREG || !read_u32(inode + INODE_LINKS) ||
            (key.inode == TRACE_INODE && key.device == TRACE_DEVICE))
            return 0;
        if (open_flags(call) != -1)
            opening_times.update(&file, &now);
        if (is_repeated_too_often(inode + key.generation + new.op))
            return 0;
        u64 *opened = opening_times.lookup(&file);
        scratch->record.opened = opened ? *opened : 0;
        scratch->record.number = new.op == OP_WRITE ? result : 0;
    }
    if (old.op)
        send_target(scratch, &old);
    scratch->record.is_new_name = !!old.op;
    if (new.op)
        send_target(scratch, &new);
    return 0;
}

int on_signal(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who || who->is_supervisor)
        return 0;
    int call = current_call();
    bool is_sent = call == NR_kill || call == NR_tkill || call == NR_tgkill ||
                   call == NR_rt_sigqueueinfo || call == NR_rt_tgsigqueueinfo ||
                   call == NR_pidfd_send_signal;
    u64 task = ctx->args[2];
    u32 pid = visible_pid(task), slot = pid % PID_SLOTS;
    /* Unlike the map of members, this still knows those that have exited. */
    struct PidSlot *last = pids.lookup(&slot);
    if (!is_sent || is_in_interrupt(ctx) || !last ||
        (last->pid == pid && last->born == birth_time(task) && last->tree == who->tree))
        return 0;
    struct SignalRecord record = {RECORD_SIGNAL, who->tree, pid, ctx->args[0]};
    bpf_probe_read_kernel(record.comm, sizeof(record.comm),
                          (void *)(read_u64(task + TASK_LEADER) + TASK_COMM));
    send_effect(&record, sizeof(record));
    return 0;
}

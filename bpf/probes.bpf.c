/*
 * Ties file changes to process trees, with raw tracepoints only.
 *
 * Kernel objects are plain addresses here. A generated header comes first: offsets and call numbers
 * from kernel.py, the structs with capitalised names from records.py, and the OP_, SEES_ and MARK_
 * constants from tracer/backends/ebpf.py, which also lists the tracepoint of each program.
 *
 * A preemptible kernel skips a program that is already running on the same CPU. So no program may
 * depend on another having run.
 */

#define __maybe_unused __attribute__((unused)) /* by the probes of a pass */
#define S_IFMT 0170000
#define S_IFREG 0100000
#define S_IFDIR 0040000
#define O_ACCMODE 3
#define O_TRUNC 01000
#define O_APPEND 02000
#define O_TMPFILE 020000000
#define FMODE_WRITE 0x2
#define FMODE_CREATED 0x100000
#define MAP_SHARED 0x1
#define MAP_ANONYMOUS 0x20
#define CLONE_THREAD 0x10000
#define PF_IO_WORKER 0x10
#define IOMAP_DIRECT_WRITE 0x11
#define UTIME_OMIT ((1 << 30) - 2)
#define EFBIG 27
#define X32_CALL 0x40000000
#define UPID_SIZE 16
#define MAX_ANCESTORS 64
#define MAX_ALIASES 4
#define SEARCHED_DESCRIPTORS 32
#define MAX_TREES (OBSERVER_TREE ? 32768 : 4096)
#define ORIGIN_SLOTS 16384
#define NO_OFFSET ((u64)-1)
#define NO_CALL (-1)             /* a page fault or an interrupt */
#define UNKNOWN_SYSCALL_ABI (-2) /* a 32-bit call, or an io_uring worker */

/* Each program has its own scratch record, because one program can preempt another. */
enum { FOR_EXEC, FOR_WRITE, FOR_DIRECT, FOR_DIRECT_END, FOR_INODE, FOR_NEW_INODE, FOR_PAGE,
       FOR_SYSCALL, FOR_URING, SCRATCH_SLOTS };

/* A process in a tree. Its start time tells it from a later process with the same pid. */
struct member {
    u64 started;
    u32 tree, pid, is_supervisor;
    /* In an observed tree: whether it is the first process, and that one's stdout and stderr. */
    u32 is_root;
    u64 streams[2];
    /* Their inodes if regular files, and whether it has opened one again, as /dev/stderr. */
    u64 outputs[2], has_reopened;
};

/* The members that created and last moved a file, among the inode numbers that share a slot. */
struct origin {
    u64 inode, folder;
    u32 generation, tree, creator, mover;
};

/* The tracer's pid namespace. Every pid is given as the tracer, and so fanotify, sees it. */
struct pid_namespace {
    u64 level, address;
};

/* Addresses of the kernel's per-CPU variables. Each CPU's copy lies at its own offset from these. */
struct per_cpu_addresses {
    u64 cpu_states, on_switch_active, stats[PROGRAM_SLOTS];
};

/* The member that is running on a CPU, and that CPU's counts of skips when it began to. */
struct cpu_state {
    volatile u64 own_address;
    u32 tree, is_supervisor;
    u64 skips[PROGRAM_SLOTS];
};

struct change {
    u64 inode, dentry, name_hash, bytes, end;
    u32 op, is_partial;
};

struct scratch {
    struct FileRecord file;
    char names[PATH_BYTES + 256];
    /* In map memory, so that the verifier does not walk a loop once for each of their values. */
    volatile u64 depth, used;
};

BPF_HASH(members, u32, struct member, 32768);
BPF_HASH(trees, u32, struct TreeStatus, MAX_TREES);
BPF_HASH(supervisors, u32, u32, 1024);
BPF_HASH(tallies, struct TallyKey, struct Tally, 65536);
BPF_ARRAY(pids, struct PidSlot, PID_SLOTS);
BPF_ARRAY(origins, struct origin, ORIGIN_SLOTS);
BPF_ARRAY(namespaces, struct pid_namespace, 1);
BPF_ARRAY(addresses, struct per_cpu_addresses, 1);
BPF_PERCPU_ARRAY(cpu_states, struct cpu_state, 1);
BPF_PERCPU_ARRAY(scratches, struct scratch, SCRATCH_SLOTS);
BPF_RINGBUF_OUTPUT(ring, 2048);

/* bpf_probe_read_user by number: for each call by name, bcc reads all of /proc/kallsyms again. */
static long (*read_user)(void *to, u32 size, const void *from) = (void *)112;
static __maybe_unused long (*read_user_string)(void *to, u32 size, const void *from) = (void *)114;

static u64 read_u64(u64 address)
{
    u64 value;
    bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
    return value;
}

static u32 read_u32(u64 address)
{
    u32 value;
    bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
    return value;
}

static u64 read_user_u64(u64 address)
{
    u64 value;
    read_user(&value, sizeof(value), (void *)address);
    return value;
}

/*
 * The pointer if the condition holds, else NULL. Use this in place of `?:`, after which LLVM may
 * test the condition again where the caller tests the pointer. The verifier can't relate the two.
 */
static void *only_if(bool condition, void *pointer)
{
    pointer = condition ? pointer : NULL;
    asm volatile("" : "+r"(pointer));
    return pointer;
}

static void count_loss(u32 tree, bool in_ring)
{
    struct TreeStatus *status = trees.lookup(&tree);
    if (status)
        __sync_fetch_and_add(in_ring ? &status->lost_in_ring : &status->lost_in_maps, 1);
}

static bool send(u32 tree, void *record, u64 size)
{
    if (!ring.ringbuf_output(record, size, BPF_RB_NO_WAKEUP))
        return true;
    count_loss(tree, true);
    return false;
}

/* ---- Processes ---- */

static u64 start_time(u64 task)
{
    return read_u64(read_u64(task + TASK_LEADER) + TASK_STARTED);
}

/* Unlike the start time, this counts the time spent suspended, as /proc does. */
static u64 birth_time(u64 task)
{
    return read_u64(read_u64(task + TASK_LEADER) + TASK_BORN);
}

static u32 visible_pid(u64 task)
{
    u32 zero = 0;
    struct pid_namespace *ours = namespaces.lookup(&zero);
    u64 pid = read_u64(read_u64(task + TASK_LEADER) + TASK_PID);
    if (!ours || read_u32(pid + PID_LEVEL) < ours->level)
        return 0;
    u64 number = pid + PID_NUMBERS + UPID_SIZE * ours->level;
    return read_u64(number + UPID_NS) == ours->address ? read_u32(number) : 0;
}

static struct member *current_member(void)
{
    u32 key = bpf_get_current_pid_tgid() >> 32;
    struct member *who = members.lookup(&key);
    return only_if(who && who->started == start_time(bpf_get_current_task()), who);
}

/* The task or its nearest ancestor that is in a tree. Orphans go to the tree's supervisor. */
static struct member *nearest_member(u64 task)
{
#pragma nounroll
    for (int step = 0; step < MAX_ANCESTORS; step++) {
        u32 key = read_u32(task + TASK_TGID);
        if (key <= 1)
            break;
        struct member *found = members.lookup(&key);
        if (found && found->started == start_time(task))
            return only_if(trees.lookup(&found->tree), found);
        task = read_u64(task + TASK_PARENT);
    }
    return NULL;
}

/* Record that a process has started, in its parent's tree or outside all of them. */
static void add_process(u64 task, struct member *parent)
{
    u32 key = read_u32(task + TASK_TGID), pid = visible_pid(task), slot = pid % PID_SLOTS;
    struct member child = {};
    child.started = start_time(task);
    child.tree = parent ? parent->tree : 0;
    child.pid = pid;
    if (parent) {
        __builtin_memcpy(child.streams, parent->streams, sizeof(child.streams));
        __builtin_memcpy(child.outputs, parent->outputs, sizeof(child.outputs));
        child.has_reopened = parent->has_reopened;
    }
    struct ProcessRecord record = {RECORD_FORK, child.tree, pid, 0, key, child.started};
    struct PidSlot *last = pids.lookup(&slot);
    if (!last)
        return;
    bool was_member = last->pid == pid && last->tree;
    record.vacated = last->pid == pid && last->exited ? last->at : 0;
    *last = (struct PidSlot){child.started, birth_time(task), pid, child.tree,
                             visible_pid(read_u64(task + TASK_PARENT))};
    if (!parent) {
        record.type = RECORD_REUSE;
        if (was_member)
            send(0, &record, sizeof(record));
    } else if (members.update(&key, &child)) {
        count_loss(child.tree, false);
    } else {
        record.parent = parent->pid;
        send(child.tree, &record, sizeof(record));
    }
}

/* Threads that exit together can each seem to be the last, and the first ends the process. */
static bool has_exited(u64 task)
{
    u32 pid = visible_pid(task), slot = pid % PID_SLOTS;
    struct PidSlot *last = pids.lookup(&slot);
    return last && last->exited && last->pid == pid && last->born == birth_time(task);
}

/* The current process as a member. It joins its ancestors' tree now if its fork was skipped. */
static struct member *adopt_current(void)
{
    u64 task = bpf_get_current_task();
    struct member *nearest = nearest_member(task);
    if (!nearest || nearest == current_member())
        return nearest;
    if (has_exited(task))
        return NULL;
    add_process(task, nearest);
    return current_member();
}

/* Run by the tracer itself. */
int learn_namespace(struct bpf_raw_tracepoint_args *ctx)
{
    u32 zero = 0;
    u64 pid = read_u64(bpf_get_current_task() + TASK_PID);
    struct pid_namespace ours = {read_u32(pid + PID_LEVEL)};
    ours.address = read_u64(pid + PID_NUMBERS + UPID_SIZE * ours.level + UPID_NS);
    return namespaces.update(&zero, &ours);
}

int on_set_name(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    u32 key = bpf_get_current_pid_tgid() >> 32, pid = visible_pid(task);
    u32 *tree = supervisors.lookup(&pid);
    if (!tree)
        return 0;
    struct member supervisor = {};
    supervisor.started = start_time(task);
    supervisor.tree = *tree;
    supervisor.pid = pid;
    supervisor.is_supervisor = 1;
    return members.update(&key, &supervisor);
}

int on_fork(struct bpf_raw_tracepoint_args *ctx)
{
    if (!(ctx->args[1] & CLONE_THREAD))
        add_process(ctx->args[0], adopt_current());
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    if (read_u32(read_u64(task + TASK_SIGNAL) + SIGNAL_LIVE))
        return 0;
    struct member *who = adopt_current();
    if (!who && has_exited(task))
        return 0;
    u32 key = bpf_get_current_pid_tgid() >> 32, pid = visible_pid(task), slot = pid % PID_SLOTS;
    struct PidSlot now = {bpf_ktime_get_ns(), birth_time(task), pid, who ? who->tree : 0, 0, true};
    struct PidSlot *last = pids.lookup(&slot);
    if (!last)
        return 0;
    /* An orphan has got another parent since its fork. */
    bool was_seen = last->pid == pid && last->born == now.born;
    now.parent = was_seen ? last->parent : visible_pid(read_u64(task + TASK_PARENT));
    *last = now;
    if (who) {
        struct ProcessRecord record = {RECORD_EXIT, who->tree, pid, 0, key, now.at};
        record.status = read_u32(task + TASK_EXIT_CODE);
        send(who->tree, &record, sizeof(record));
    }
    if (members.lookup(&key))
        members.delete(&key);
    return 0;
}

/* ---- The current system call ---- */

static u64 registers(void)
{
    return (u64)bpf_task_pt_regs(bpf_get_current_task_btf());
}

#define ARG(n) read_u64(registers() + CALL_ARG##n)

static int current_call(void)
{
    u64 task = bpf_get_current_task();
    int call = read_u32(registers() + CALL_NUMBER);
    if (read_u32(task + TASK_FLAGS) & PF_IO_WORKER)
        return UNKNOWN_SYSCALL_ABI;
    if (call == NO_CALL)
        return NO_CALL;
    bool is_foreign = (read_u32(task + TASK_COMPAT) & COMPAT_BIT) || call >= X32_CALL;
    return is_foreign ? UNKNOWN_SYSCALL_ABI : call;
}

static bool is_write_call(int call)
{
    return call == NR_write || call == NR_writev || call == NR_pwrite64 || call == NR_pwritev ||
           call == NR_pwritev2 || call == NR_sendfile || call == NR_splice ||
           call == NR_copy_file_range;
}

static bool is_read_call(int call)
{
    return call == NR_read || call == NR_readv || call == NR_pread64 || call == NR_preadv ||
           call == NR_preadv2 || call == NR_recvfrom || call == NR_recvmsg;
}

static bool is_move_call(int call)
{
    return call == NR_rename || call == NR_renameat || call == NR_renameat2 || call == NR_link ||
           call == NR_linkat;
}

static bool is_unlink_call(int call)
{
    return call == NR_unlink || call == NR_unlinkat;
}

/* Whether the call's arguments say nothing of what it does to files. */
static bool is_opaque_call(int call)
{
    return call == UNKNOWN_SYSCALL_ABI || call == NR_io_submit || call == NR_io_uring_setup ||
           call == NR_io_uring_enter;
}

static bool sets_mtime(int call)
{
    if (call != NR_utimensat)
        return call == NR_utime || call == NR_utimes || call == NR_futimesat;
    u64 times = ARG(2);
    return !times || read_user_u64(times + 24) != UTIME_OMIT;
}

/* -1 if the call opens nothing. */
static int open_flags(int call)
{
    if (call == NR_openat || call == NR_open_by_handle_at)
        return ARG(2);
    if (call == NR_openat2)
        return read_user_u64(ARG(2));
    return call == NR_open ? ARG(1) : call == NR_creat ? O_TRUNC : -1;
}

static u64 file_in(u64 task, u32 fd)
{
    u64 table = read_u64(read_u64(task + TASK_FILES) + FILES_TABLE);
    if (fd >= read_u32(table + TABLE_SIZE))
        return 0;
    return read_u64(read_u64(table + TABLE_FILES) + 8 * (u64)fd);
}

static u64 file_of(u32 fd)
{
    return file_in(bpf_get_current_task(), fd);
}

/* The file that a write call names. Another thread may since have reused the descriptor. */
static u64 written_file(int call)
{
    if (!is_write_call(call))
        return 0;
    return file_of(call == NR_splice || call == NR_copy_file_range ? ARG(2) : ARG(0));
}

/* ---- Whose probes the kernel skips ---- */

/* Run by the tracer itself, on the descriptors of a program, of on_switch and of cpu_states. */
int learn_addresses(struct bpf_raw_tracepoint_args *ctx)
{
    u32 zero = 0, slot = ctx->args[0] % PROGRAM_SLOTS;
    struct per_cpu_addresses *known = addresses.lookup(&zero);
    if (!known)
        return 1;
    known->stats[slot] = read_u64(read_u64(file_of(ctx->args[1]) + FILE_PRIVATE) + PROGRAM_STATS);
    known->on_switch_active =
        read_u64(read_u64(file_of(ctx->args[2]) + FILE_PRIVATE) + PROGRAM_ACTIVE);
    known->cpu_states = read_u64(read_u64(file_of(ctx->args[3]) + FILE_PRIVATE) + ARRAY_PER_CPU);
    return 0;
}

/*
 * The kernel counts skips for each CPU, so those counted while a member ran there were its own.
 * This program runs with preemption off, and is never skipped itself.
 */
int on_switch(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = ctx->args[2];
    u32 zero = 0, key = read_u32(task + TASK_TGID);
    struct member *next = members.lookup(&key);
    struct cpu_state *cpu = cpu_states.lookup(&zero);
    struct per_cpu_addresses *known = addresses.lookup(&zero);
    if (!cpu || !known || (!next && !cpu->tree))
        return 0;
    cpu->own_address = (u64)cpu;
    u64 offset = cpu->own_address - known->cpu_states;
    /* This program is active now. If that does not show, the counts are not where we look. */
    bool is_sound = STATS_MISSES && read_u32(known->on_switch_active + offset);
    u32 tree = cpu->tree;
    struct TreeStatus *status = trees.lookup(&tree);
#pragma unroll
    for (u32 slot = 0; slot < PROGRAM_SLOTS; slot++) {
        if (!known->stats[slot])
            break;
        u64 skips = read_u64(known->stats[slot] + offset + STATS_MISSES);
        /* Slot 0 is on_fork. A supervisor's other skips cost only a second try at the control. */
        if (status && (skips != cpu->skips[slot] || !is_sound) && !(cpu->is_supervisor && slot))
            status->skipped[slot] = true;
        cpu->skips[slot] = skips;
    }
    cpu->tree = next ? next->tree : 0;
    cpu->is_supervisor = next && next->is_supervisor;
    return 0;
}

/* ---- Reporting a change ---- */

static u32 file_type(u64 inode)
{
    return read_u32(inode + INODE_MODE) & S_IFMT;
}

static bool has_mark(u64 inode, u32 mark)
{
    return (read_u32(inode + INODE_MARKS) & mark) == mark;
}

static bool is_on_ext4(u64 inode)
{
    return read_u32(read_u64(inode + INODE_SUPER) + SUPER_MAGIC) == EXT4_MAGIC;
}

static u64 newest_name(u64 inode)
{
    u64 alias = read_u64(inode + INODE_NAMES);
    return alias ? alias - DENTRY_ALIAS : 0;
}

static u64 folder_of(u64 dentry)
{
    return read_u64(read_u64(dentry + DENTRY_PARENT) + DENTRY_INODE);
}

static void identify(struct FileKey *key, u64 inode)
{
    key->device = read_u32(read_u64(inode + INODE_SUPER) + SUPER_DEVICE);
    key->generation = read_u32(inode + INODE_GENERATION);
    key->inode = read_u64(inode + INODE_NUMBER);
}

static void add_to_tally(struct member *who, struct TallyKey *key, struct Tally *tally,
                         struct change *change)
{
    u64 start = change->end - change->bytes;
    tally->total += change->bytes;
    if (change->end == NO_OFFSET || change->end < change->bytes)
        return;
    if (tally->partial && start == tally->end - tally->partial) {
        /* The filesystem threw the partial copy away, and this is its second try. */
        tally->total -= tally->partial;
    } else if (start != tally->end || !tally->ranges) {
        tally->partial = 0;
        if (++tally->ranges > MAX_RANGES)
            return;
        if (tally->ranges > 1) {
            struct RangeRecord closed = {
                RECORD_RANGE, who->tree, who->pid, 0, *key, tally->start, tally->end};
            send(who->tree, &closed, sizeof(closed));
        }
        tally->start = start;
    }
    tally->end = change->end;
    tally->partial = change->is_partial ? change->bytes : 0;
}

/* The nearest watched folder above a name, or 0, and how many names lie below it. */
static u64 find_watched_folder(u64 dentry, volatile u64 *depth)
{
    *depth = 0;
#pragma nounroll
    for (u32 steps = 1; steps <= MAX_DEPTH; steps++) {
        u64 parent = read_u64(dentry + DENTRY_PARENT);
        if (parent == dentry || !parent)
            break;
        dentry = parent;
        u64 folder = read_u64(dentry + DENTRY_INODE);
        if (has_mark(folder, MARK_WATCHED_FOLDER)) {
            *depth = steps;
            return folder;
        }
    }
    return 0;
}

/* Append a full path, innermost name first, to a text of 2 * PATH_BYTES + 256 bytes. */
static __maybe_unused void add_path(char *text, volatile u64 *used, u64 dentry, u64 vfsmount)
{
    u64 mount = vfsmount - MOUNT_VFS;
#pragma nounroll
    for (int step = 0; step < MAX_DEPTH; step++) {
        u64 at = *used;
        if (at >= 2 * PATH_BYTES)
            break;
        if (dentry != read_u64(mount + MOUNT_ROOT)) {
            *used = at + bpf_probe_read_kernel_str(text + at, 256,
                                                   (void *)read_u64(dentry + DENTRY_NAME));
            dentry = read_u64(dentry + DENTRY_PARENT);
            continue;
        }
        u64 parent = read_u64(mount + MOUNT_PARENT);
        if (parent == mount)
            break;
        dentry = read_u64(mount + MOUNT_POINT);
        mount = parent;
    }
}

/* Send the first change of its kind to a file, if that may be a watched one. */
static bool send_file(struct member *who, struct TallyKey *key, struct change *change, u32 slot)
{
    struct scratch *scratch = scratches.lookup(&slot);
    u64 dentry = change->dentry ?: newest_name(change->inode);
    if (!scratch || !dentry)
        return false;
    u64 folder = find_watched_folder(dentry, &scratch->depth);
    bool is_marked = has_mark(change->inode, MARK_FILE) || has_mark(folder_of(dentry), MARK_FOLDER);
    /* A file outside the watched folders may have another name inside them. */
    if (!folder && !is_marked && change->op != OP_ROOT_CREATED) {
        /* Only a new name there can be without a mark, so it is among the latest. */
        if (file_type(change->inode) != S_IFREG || read_u32(change->inode + INODE_LINKS) < 2 ||
            change->op == OP_DELETE || change->op == OP_MOVE_OUT)
            return false;
        u64 alias = read_u64(change->inode + INODE_NAMES);
#pragma nounroll
        for (int step = 0; step < MAX_ALIASES && alias && !folder; step++) {
            dentry = alias - DENTRY_ALIAS;
            folder = find_watched_folder(dentry, &scratch->depth);
            alias = read_u64(alias);
        }
        if (!folder)
            return false;
    }
    /* Skip unlinked files, which no watchdog can read. The supervisor's control is one. */
    bool is_removal = change->op == OP_DELETE || change->op == OP_ROOT_REMOVED;
    if (!read_u32(change->inode + INODE_LINKS) && !is_removal && !who->is_supervisor)
        return false;
    if (!trees.lookup(&who->tree))
        return false;

    scratch->used = 0;
#pragma nounroll
    for (u32 step = 0; step < MAX_DEPTH && step < scratch->depth; step++) {
        u64 at = scratch->used;
        if (at >= PATH_BYTES)
            break;
        scratch->used = at + bpf_probe_read_kernel_str(scratch->names + at, 256,
                                                       (void *)read_u64(dentry + DENTRY_NAME));
        dentry = read_u64(dentry + DENTRY_PARENT);
    }

    struct FileRecord *record = &scratch->file;
    record->type = RECORD_FILE;
    record->tree = who->tree;
    record->pid = who->pid;
    record->sampled = 0;
    record->key = *key;
    identify(&record->folder, folder);
    int call = change->op == OP_WRITE ? current_call() : NO_CALL;
    if (call == NR_write || call == NR_pwrite64) {
        u64 size = ARG(2), buffer = ARG(1);
        if (size > SAMPLE_BYTES)
            size = SAMPLE_BYTES;
        if (!read_user(record->sample, size, (void *)buffer))
            record->sampled = size;
    }
    u64 length = scratch->used;
    if (length < PATH_BYTES)
        return send(who->tree, record, sizeof(*record) + length);
    count_loss(who->tree, false);
    return false;
}

static __maybe_unused bool is_output(struct member *who, u64 inode)
{
    return inode && (inode == who->outputs[0] || inode == who->outputs[1]);
}

/* The first change of its kind to a file is sent. The rest are summed here. */
static void report(struct member *who, struct change *change, u32 slot)
{
    struct TallyKey key = {{}, bpf_get_current_pid_tgid(), who->started, change->name_hash,
                           change->op};
    identify(&key.file, change->inode);
#if OBSERVER_TREE
    if (change->op == OP_WRITE && (who->streams[0] || who->streams[1])) {
        u64 file = written_file(current_call());
        if (file && (file == who->streams[0] || file == who->streams[1]))
            key.name = file;
    }
    if (who->has_reopened && is_output(who, change->inode)) {
        if (change->op == OP_WRITE)
            key.name = change->inode == who->outputs[0] ? who->streams[0] : who->streams[1];
        else if (change->op == OP_TRUNCATE)
            key.op = change->op = OP_OUTPUT;
    }
#endif
    struct Tally *tally = tallies.lookup(&key);
    if (!tally) {
        /* Only a member's exit clears its tallies, so an outsider gets none. */
        if (!send_file(who, &key, change, slot) || !who->pid)
            return;
        struct Tally empty = {};
        tallies.update(&key, &empty);
        tally = tallies.lookup(&key);
    }
    if (!tally)
        count_loss(who->tree, false);
    else if (change->op == OP_WRITE)
        add_to_tally(who, &key, tally, change);
}

/* Where a file's origin is kept. With `exact`, only if the slot is about that very file. */
static struct origin *origin_of(u64 inode, bool exact)
{
    u32 slot = read_u64(inode + INODE_NUMBER) % ORIGIN_SLOTS;
    struct origin *origin = origins.lookup(&slot);
    if (!origin || !exact)
        return origin;
    bool same = origin->inode == inode && origin->generation == read_u32(inode + INODE_GENERATION);
    return only_if(same, origin);
}

/* Record who created this inode, even outside the watch: its folder may be moved in later. */
static void note_origin(struct member *who, u64 inode, u64 folder, u32 creator, u32 mover)
{
    struct origin *origin = origin_of(inode, false);
    if (origin)
        *origin = (struct origin){
            inode, folder, read_u32(inode + INODE_GENERATION), who->tree, creator, mover};
}

/* Run by the tracer itself, on a descriptor. Returns the file's mover, or else its creator. */
int find_origin(struct bpf_raw_tracepoint_args *ctx)
{
    u64 file = file_of(ctx->args[0]), wants_mover = ctx->args[1];
    struct origin *origin = origin_of(read_u64(file + FILE_INODE), true);
    if (!origin)
        return 0;
    if (wants_mover)
        return origin->mover;
    return origin->folder == folder_of(read_u64(file + FILE_DENTRY)) ? origin->creator : 0;
}

/* ---- Exec, and the trees that an observer finds there ---- */

#if OBSERVER_TREE
struct word {
    char text[WORD_BYTES];
};

struct start_scratch {
    struct StartRecord record;
    char text[2 * PATH_BYTES + 256 + ARGV_BYTES];
    volatile u64 used;
    u32 count;
};

BPF_HASH(words, struct word, u32, 16384);
BPF_HASH(accepted, u32, u32, MAX_TREES);
BPF_PERCPU_ARRAY(start_scratches, struct start_scratch, 1);

static bool has_dry_run_word(u64 argv, u64 end, char *buffer)
{
#pragma nounroll
    for (int place = 0; place < SEARCHED_WORDS && argv < end; place++) {
        struct word word = {};
        long length = read_user_string(word.text, sizeof(word.text), (void *)argv);
        if (place && words.lookup(&word))
            return true;
        if (length == sizeof(word.text))
            length = read_user_string(buffer, PATH_BYTES, (void *)argv);
        if (length <= 0)
            break;
        argv += length;
    }
    return false;
}

/* Make the current process the root of a new tree, if what it has executed may be a dry run. */
static void start_tree(u64 exec, u32 outer, u64 argv, u64 length)
{
    u32 zero = 0, key = bpf_get_current_pid_tgid() >> 32;
    struct start_scratch *scratch = start_scratches.lookup(&zero);
    if (!scratch || accepted.lookup(&outer))
        return;
    u64 task = bpf_get_current_task();
    u64 name = read_u64(read_u64(task + TASK_PARENT) + TASK_LEADER) + TASK_COMM;
    bool is_supervised = read_u64(name) == SUPERVISOR_NAME_0 && read_u64(name + 8) == SUPERVISOR_NAME_1;
    if (!is_supervised && !has_dry_run_word(argv, argv + length, scratch->text))
        return;
    struct member root = {.started = start_time(task), .pid = visible_pid(task), .is_root = 1};
    if (!root.pid)
        return;
    root.tree = 1U << 31 | bpf_get_smp_processor_id() << 20 | (++scratch->count & 0xfffff);

    struct StartRecord *record = &scratch->record;
    record->type = RECORD_START;
    record->tree = root.tree;
    record->pid = root.pid;
    record->outer = outer;
    record->key = key;
    record->at = bpf_ktime_get_ns();
    record->is_supervised = is_supervised;
#pragma unroll
    for (int stream = 0; stream < 2; stream++) {
        u64 file = file_of(stream + 1), inode = read_u64(file + FILE_INODE);
        root.streams[stream] = file;
        record->streams[stream] = file_type(inode) == S_IFREG ? file : 0;
        root.outputs[stream] = record->streams[stream] ? inode : 0;
        identify(&record->stream_files[stream], inode);
    }
    u64 caller = task;
#pragma unroll
    for (int step = 0; step < CALLERS; step++) {
        caller = read_u64(read_u64(caller + TASK_PARENT) + TASK_LEADER);
        record->callers[step].pid = visible_pid(caller);
        bpf_probe_read_kernel(record->callers[step].comm, 16, (void *)(caller + TASK_COMM));
    }
    scratch->used = bpf_probe_read_kernel_str(scratch->text, PATH_BYTES,
                                              (void *)read_u64(exec + EXEC_FILENAME));
    u64 fs = read_u64(task + TASK_FS);
    add_path(scratch->text, &scratch->used, read_u64(fs + FS_CWD_DENTRY),
             read_u64(fs + FS_CWD_MOUNT));
    u64 at = scratch->used;
    if (at > 2 * PATH_BYTES + 256 || length > ARGV_BYTES)
        return;
    record->argv_at = at;
    read_user(scratch->text + at, length, (void *)argv);

    struct TreeStatus empty = {};
    if (trees.insert(&root.tree, &empty) ||
        ring.ringbuf_output(record, sizeof(*record) + at + length, BPF_RB_FORCE_WAKEUP)) {
        trees.delete(&root.tree);
        count_loss(OBSERVER_TREE, true);
    } else if (members.update(&key, &root)) {
        count_loss(root.tree, false);
    }
    struct cpu_state *cpu = cpu_states.lookup(&zero);
    if (cpu)
        cpu->tree = root.tree;
}

static bool has_text(const char *text, const char *wanted, u32 size)
{
#pragma unroll
    for (u32 at = 0; at < size; at++)
        if (text[at] != wanted[at])
            return false;
    return true;
}

/* The descriptor that the current call opens again for writing, as /dev/stderr does, or 0. */
static u32 reopened_descriptor(void)
{
    int call = current_call(), flags = open_flags(call);
    char path[17] = {}, out[] = "/dev/stdout", err[] = "/dev/stderr";
    char in_dev[] = "/dev/fd/", in_proc[] = "/proc/self/fd/";
    if (flags == -1 || !(flags & O_ACCMODE))
        return 0;
    read_user_string(path, sizeof(path), (void *)(call == NR_open ? ARG(0) : ARG(1)));
    if (has_text(path, in_dev, 8) && !path[9])
        return path[8] - '0';
    if (has_text(path, in_proc, 14) && !path[15])
        return path[14] - '0';
    return has_text(path, out, sizeof(out)) ? 1 : has_text(path, err, sizeof(err)) ? 2 : 0;
}

/*
 * An open has no tracepoint, and a file that was opened as /dev/stderr looks like any other. But the
 * kernel allocates memory to follow /proc/self, and again to tell fanotify of the close.
 */
int on_allocate(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who || !(who->outputs[0] || who->outputs[1]))
        return 0;
    u32 number = reopened_descriptor();
    u64 again = number ? file_of(number) : 0;
    bool is_stream = again == who->streams[0] || again == who->streams[1] || who->has_reopened;
    if (is_stream && is_output(who, read_u64(again + FILE_INODE))) {
        who->has_reopened = true;
        return 0;
    }
#pragma nounroll
    for (u32 fd = 0; fd < SEARCHED_DESCRIPTORS && who->has_reopened; fd++) {
        u64 file = file_of(fd);
        if (file != who->streams[0] && file != who->streams[1] &&
            is_output(who, read_u64(file + FILE_INODE)))
            return 0;
    }
    who->has_reopened = false;
    return 0;
}
#endif

int on_exec(struct bpf_raw_tracepoint_args *ctx)
{
    u32 slot = FOR_EXEC;
    u64 memory = read_u64(bpf_get_current_task() + TASK_MM);
    u64 argv = read_u64(memory + MM_ARG_START);
    u64 length = read_u64(memory + MM_ARG_END) - argv;
    if (length > ARGV_BYTES)
        length = ARGV_BYTES;
    struct member *who = adopt_current();
#if OBSERVER_TREE
    start_tree(ctx->args[2], who ? who->tree : 0, argv, length);
    who = current_member();
#endif
    struct ExecRecord *record = (struct ExecRecord *)scratches.lookup(&slot);
    if (!who || !record || length > ARGV_BYTES)
        return 0;
    *record = (struct ExecRecord){RECORD_EXEC, who->tree, who->pid, 0, bpf_ktime_get_ns()};
    bpf_get_current_comm(record->comm, sizeof(record->comm));
    if (read_user(record + 1, length, (void *)argv))
        length = 0;
    send(who->tree, record, sizeof(*record) + length);
    return 0;
}

/* ---- ext4: the filesystem names the file that changed ---- */

int on_write_end(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u32 wanted = ctx->args[2], copied = ctx->args[3];
    if (!who || !copied)
        return 0;
    struct change change = {.op = OP_WRITE, .inode = ctx->args[0], .bytes = copied};
    change.end = ctx->args[1] + copied;
    change.is_partial = copied < wanted;
    report(who, &change, FOR_WRITE);
    return 0;
}

/* A direct write may end in another task, so its start is what ties it to a member. */
int on_direct_io(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u64 iterator = ctx->args[0];
    if (!who || (read_u32(iterator + IOMAP_FLAGS) & IOMAP_DIRECT_WRITE) != IOMAP_DIRECT_WRITE)
        return 0;
    struct change change = {.op = OP_ALTER, .inode = read_u64(iterator + IOMAP_INODE)};
    if (is_on_ext4(change.inode))
        report(who, &change, FOR_DIRECT);
    return 0;
}

int on_direct_io_end(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u64 request = ctx->args[0];
    long result = ctx->args[2];
    if (!who || result <= 0)
        return 0;
    u64 file = read_u64(request + KIOCB_FILE);
    struct change change = {.op = OP_WRITE, .inode = read_u64(file + FILE_INODE), .bytes = result};
    change.end = read_u64(request + KIOCB_POS);
    /* A call that copies may be reading this file. Under an overlay, the files differ anyway. */
    int call = current_call();
    bool copies = call == NR_sendfile || call == NR_splice || call == NR_copy_file_range;
    if (is_write_call(call) && (!copies || file == written_file(call)) && is_on_ext4(change.inode))
        report(who, &change, FOR_DIRECT_END);
    return 0;
}

/* A page is dirtied outside a write call: by a page fault, or by a read into a mapping. */
int on_page_dirty(struct bpf_raw_tracepoint_args *ctx)
{
    /* Every write comes here too, so it is ruled out in the cheapest way. */
    if (is_write_call(read_u32(registers() + CALL_NUMBER)))
        return 0;
    struct member *who = current_member();
    if (!who)
        return 0;
    int call = current_call();
    if (call != NO_CALL && !is_read_call(call))
        return 0;
    u64 mapping = read_u64(read_u64(ctx->args[0] + BUFFER_FOLIO) + FOLIO_MAPPING);
    struct change change = {.op = OP_STORE, .inode = read_u64(mapping + MAPPING_HOST)};
    if (file_type(change.inode) == S_IFREG && is_on_ext4(change.inode))
        report(who, &change, FOR_PAGE);
    return 0;
}

int on_new_inode(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    u64 inode = ctx->args[0], folder = ctx->args[1];
    if (!who)
        return 0;
    note_origin(who, inode, folder, who->pid, 0);
    int flags = open_flags(current_call());
    /* In a marked folder, fanotify reports it, and with its name. */
    bool is_marked = has_mark(folder, MARK_FOLDER);
    if ((is_marked && !who->is_root) || (flags != -1 && flags & O_TMPFILE))
        return 0;
    /* The inode has no name yet, so the path is its folder's. */
    struct change change = {.op = OP_NEW_INODE, .inode = inode, .dentry = newest_name(folder)};
    if (is_marked)
        change.op = OP_ROOT_CREATED;
    report(who, &change, FOR_NEW_INODE);
    return 0;
}

/* What it means that the current call has dirtied a regular file's inode, or 0 for nothing. */
static u32 op_on_file(struct member *who, u64 inode, int call)
{
    if (is_move_call(call) || is_unlink_call(call)) {
        struct origin *origin = origin_of(inode, true);
        if (is_move_call(call) && origin)
            origin->mover = who->pid;
        else if (is_move_call(call))
            note_origin(who, inode, 0, 0, who->pid);
        if (has_mark(folder_of(newest_name(inode)), MARK_FOLDER) || call == NR_link ||
            call == NR_linkat)
            return 0;
        return is_move_call(call) ? OP_MOVE_OUT : OP_DELETE;
    }
    if (is_write_call(call))
        return read_u64(written_file(call) + FILE_INODE) == inode ? OP_WRITE_STARTED : 0;
    if (sets_mtime(call))
        return OP_TOUCH;
    int flags = open_flags(call);
    if (call == NR_truncate || call == NR_ftruncate || (flags != -1 && flags & O_TRUNC))
        return OP_TRUNCATE;
    if (call == NR_fallocate)
        return OP_ALTER;
    return call == NO_CALL || call == NR_ioctl || is_opaque_call(call) ? OP_POSSIBLE_WRITE : 0;
}

int on_inode_dirty(struct bpf_raw_tracepoint_args *ctx)
{
    struct change change = {.inode = ctx->args[0]};
    struct member *member = current_member(), who = {};
    if (member) {
        who = *member;
        u32 type = file_type(change.inode);
        int call = current_call();
        if (type == S_IFREG)
            change.op = op_on_file(&who, change.inode, call);
        else if (type == S_IFDIR && (is_move_call(call) || is_opaque_call(call)))
            change.op = has_mark(change.inode, MARK_FOLDER) ? 0 : OP_ENTRIES_MOVED;
        /* fanotify reports these too, but can't tell them from what came before the exec. */
        if (who.is_root && !change.op && (is_unlink_call(call) || call == NR_rmdir))
            change.op = OP_ROOT_REMOVED;
        else if (who.is_root && !change.op && is_move_call(call))
            change.op = read_u32(change.inode + INODE_LINKS) ? OP_ROOT_MOVED : OP_ROOT_REMOVED;
    } else if (!read_u32(change.inode + INODE_LINKS) && file_type(change.inode) == S_IFREG) {
        /* An outsider removes a member's new file, in a folder that fanotify has yet to mark. */
        struct origin *origin = origin_of(change.inode, true);
        if (!origin || !origin->creator || !is_unlink_call(current_call()) ||
            has_mark(folder_of(newest_name(change.inode)), MARK_FOLDER) ||
            nearest_member(bpf_get_current_task()))
            return 0;
        who.tree = origin->tree;
        change.op = OP_DELETE;
    }
    if (change.op)
        report(&who, &change, FOR_INODE);
    return 0;
}

/* ---- Other filesystems: the file is looked up by descriptor when a system call returns ---- */

static void note_unseen(struct member *who, u32 bits)
{
    struct TreeStatus *status = trees.lookup(&who->tree);
    if (status)
        status->unseen[bits % sizeof(status->unseen)] = true;
}

static bool is_writable(u64 file)
{
    return read_u32(file + FILE_MODE) & FMODE_WRITE;
}

/* Fills in a write, and returns its file. */
static u64 read_write_call(struct change *change, int call, long result)
{
    u64 file = written_file(call);
    if (!result || result == -EFBIG || !is_writable(file))
        return 0;
    /* Other failures, such as a full disk, can come after the mtime has been set. */
    change->op = result < 0 ? OP_POSSIBLE_WRITE : OP_WRITE;
    change->bytes = result;
    if (call == NR_pwrite64 || call == NR_pwritev) {
        if (!(read_u32(file + FILE_FLAGS) & O_APPEND))
            change->end = ARG(3) + result;
    } else if (call != NR_pwritev2 && !((call == NR_splice || call == NR_copy_file_range) && ARG(3))) {
        change->end = read_u64(file + FILE_POS);
    }
    return file;
}

/* Fills in the change that a call has made, and returns its file, or 0. */
static u64 read_call(struct member *who, struct change *change, int call, long result)
{
    if (is_write_call(call))
        return read_write_call(change, call, result);
    if (is_opaque_call(call))
        note_unseen(who, SEES_WRITES | SEES_TOUCHES | SEES_NEW_FOLDERS);
    if (call == NR_ftruncate || call == NR_fallocate) {
        u64 file = file_of(ARG(0));
        change->op = result < 0 ? OP_POSSIBLE_WRITE : call == NR_ftruncate ? OP_TRUNCATE : OP_ALTER;
        return is_writable(file) ? file : 0;
    }
    if (result < 0)
        return 0;
    int flags = open_flags(call);
    if (flags != -1) {
        u64 file = file_of(result);
        if (read_u32(file + FILE_MODE) & FMODE_CREATED) {
            change->op = OP_CREATE;
            return file;
        }
        change->op = flags & O_TRUNC ? OP_TRUNCATE : OP_OPEN_WRITABLE;
        return is_writable(file) ? file : 0;
    }
    /* Whatever its protection, since mprotect can make it writable later. */
    if (call == NR_mmap && (ARG(3) & (MAP_SHARED | MAP_ANONYMOUS)) == MAP_SHARED) {
        u64 file = file_of(ARG(4));
        change->op = OP_POSSIBLE_WRITE;
        return is_writable(file) ? file : 0;
    }
    if (sets_mtime(call)) {
        change->op = OP_TOUCH;
        if (call == NR_utimensat && !ARG(1))
            return file_of(ARG(0));
        note_unseen(who, SEES_TOUCHES | SEES_NEW_FOLDERS);
    }
    /* A call by path leaves no descriptor to look up. */
    if (is_move_call(call) || is_unlink_call(call) || call == NR_truncate || call == NR_mkdir ||
        call == NR_mkdirat || call == NR_mknod || call == NR_mknodat || call == NR_symlink ||
        call == NR_symlinkat)
        note_unseen(who, SEES_NEW_FOLDERS);
    return 0;
}

static void report_open_file(struct member *who, struct change *change, u64 file, u32 slot)
{
    change->inode = read_u64(file + FILE_INODE);
    if (file_type(change->inode) != S_IFREG || is_on_ext4(change->inode))
        return;
    change->dentry = read_u64(file + FILE_DENTRY);
    change->name_hash = read_u64(change->dentry + DENTRY_HASH);
    if (change->op == OP_CREATE)
        note_origin(who, change->inode, folder_of(change->dentry), who->pid, 0);
    report(who, change, slot);
}

int on_syscall_exit(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who)
        return 0;
    struct change change = {.end = NO_OFFSET};
    u64 file = read_call(who, &change, current_call(), ctx->args[1]);
    if (file)
        report_open_file(who, &change, file, FOR_SYSCALL);
    return 0;
}

int on_uring_done(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who || !REQUEST_RESULT)
        return 0;
    u64 request = ctx->args[1];
    u8 opcode = read_u32(request + REQUEST_OPCODE);
    int result = read_u32(request + REQUEST_RESULT);
    /* WRITEV, WRITE_FIXED, WRITE and WRITEV_FIXED */
    if (result <= 0 || (opcode != 2 && opcode != 5 && opcode != 23 && opcode != 61))
        return 0;
    struct change change = {.op = OP_WRITE, .bytes = result, .end = NO_OFFSET};
    report_open_file(who, &change, read_u64(request + REQUEST_FILE), FOR_URING);
    return 0;
}

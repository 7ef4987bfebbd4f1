/*
 * Ties file changes to process trees, with raw tracepoints only.
 *
 * Kernel objects are plain addresses here. Field offsets and call numbers arrive as constants
 * from compiler.py, and record kinds and sizes from records.py.
 */

#define S_IFMT 0170000
#define S_IFREG 0100000
#define S_IFDIR 0040000
#define O_TRUNC 01000
#define O_APPEND 02000
#define FMODE_WRITE 0x2
#define FMODE_CREATED 0x100000
#define MAP_SHARED 0x1
#define MAP_ANONYMOUS 0x20
#define CLONE_THREAD 0x10000
#define UTIME_OMIT ((1 << 30) - 2)
#define X32_CALL 0x40000000
#define UPID_SIZE 16
#define FILE_MARK 0xe          /* MODIFY | ATTRIB | CLOSE_WRITE */
#define FOLDER_MARK 0x10000300 /* RENAME | CREATE | DELETE */
#define AIO_BATCH 32
#define PID_SLOTS 65536
#define BIRTH_SLOTS 16384
#define EFBIG 27
#define UNKNOWN ((u64)-1)

/* Each hook has its own scratch record, because one hook can preempt another. */
enum { IN_EXEC, IN_CALL, IN_BUFFER, IN_URING, SCRATCH_SLOTS };

struct member {
    u64 born;
    u64 dirtied; /* the file that the current call by path has changed */
    u32 tree;
    u32 pid;
    u8 placed; /* the filesystem named a file or folder in the current call */
    u8 supervisor;
    u8 said_opaque;
    u8 said_unplaced;
};

/*
 *         small       first    second
 * FORK    parent pid  time     when the pid's last holder left
 * EXIT                time
 * REUSE               time
 * RANGE               start    end
 * files   anchor      inode    bytes in the sample
 */
struct head {
    u32 kind, tree, pid, small;
    u64 first, second;
};

/* By thread, so that sums need no lock. By name too, so that a renamed file is reported anew. */
struct tally_key {
    u64 task, born, inode, name;
    u32 generation, kind;
};

struct tally {
    u64 total, start, end, ranges;
};

struct exec_record {
    struct head head;
    char comm[16];
    char argv[ARGV_BYTES];
};

struct range_record {
    struct head head;
    struct tally_key key;
};

struct file_record {
    struct head head;
    struct tally_key key;
    char sample[SAMPLE_BYTES];
    char names[PATH_BYTES + 256];
};

struct losses {
    u64 ring, maps;
};

/* The last exit among the pids that share a slot. */
struct departure {
    u64 at;
    u32 pid, was_member;
};

/* The last file that a member created, among the inode numbers that share a slot. */
struct birth {
    u64 inode, folder;
    u32 generation, pid;
};

/* The tracer's pid namespace: every pid is given as the tracer, and so fanotify, sees it. */
struct view {
    u64 level, namespace;
};

struct deed {
    u64 inode, dentry, bytes, end, buffer;
    u32 kind;
};

BPF_HASH(members, u64, struct member, 32768);
BPF_HASH(trees, u32, struct losses, 1024);
BPF_HASH(supervisors, u32, u32, 1024);
BPF_HASH(anchors, u64, u32, 1024);
BPF_HASH(tallies, struct tally_key, struct tally, 65536);
BPF_ARRAY(departures, struct departure, PID_SLOTS);
BPF_ARRAY(births, struct birth, BIRTH_SLOTS);
BPF_ARRAY(views, struct view, 1);
BPF_PERCPU_ARRAY(scratch, struct file_record, SCRATCH_SLOTS);
BPF_RINGBUF_OUTPUT(ring, 2048);

/* bpf_probe_read_user by number: for each call by name, bcc reads all of /proc/kallsyms again. */
static long (*read_user)(void *to, u32 size, const void *from) = (void *)112;

static u64 word(u64 address)
{
    u64 value;
    bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
    return value;
}

static u32 half(u64 address)
{
    u32 value;
    bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
    return value;
}

static u64 user_word(u64 address)
{
    u64 value;
    read_user(&value, sizeof(value), (void *)address);
    return value;
}

static struct member *current_member(void)
{
    u64 task = bpf_get_current_task();
    return members.lookup(&task);
}

static int current_call(void)
{
    return half((u64)bpf_task_pt_regs(bpf_get_current_task_btf()) + CALL_NUMBER);
}

static u32 file_type(u64 inode)
{
    return half(inode + INODE_MODE) & S_IFMT;
}

static bool has_mark(u64 inode, u32 mark)
{
    return (half(inode + INODE_MARKS) & mark) == mark;
}

static u64 newest_name(u64 inode)
{
    u64 alias = word(inode + INODE_NAMES);
    return alias ? alias - DENTRY_ALIAS : 0;
}

static u64 file_of(u32 fd)
{
    u64 table = word(word(bpf_get_current_task() + TASK_FILES) + FILES_TABLE);
    if (fd >= half(table + TABLE_SIZE))
        return 0;
    return word(word(table + TABLE_FILES) + 8 * (u64)fd);
}

static bool is_writable(u64 file)
{
    return half(file + FILE_MODE) & FMODE_WRITE;
}

static u32 visible_pid(u64 task)
{
    u32 zero = 0;
    struct view *view = views.lookup(&zero);
    u64 pid = word(word(task + TASK_LEADER) + TASK_PID);
    if (!view || half(pid + PID_LEVEL) < view->level)
        return 0;
    u64 number = pid + PID_NUMBERS + UPID_SIZE * view->level;
    return word(number + UPID_NS) == view->namespace ? half(number) : 0;
}

static void count_loss(u32 tree, bool in_ring)
{
    struct losses *losses = trees.lookup(&tree);
    if (losses && in_ring)
        __sync_fetch_and_add(&losses->ring, 1);
    else if (losses)
        __sync_fetch_and_add(&losses->maps, 1);
}

static void send(u32 tree, void *record, u64 size)
{
    if (ring.ringbuf_output(record, size, BPF_RB_NO_WAKEUP))
        count_loss(tree, true);
}

static void send_head(struct member *who, u32 kind, u32 small, u64 second)
{
    struct head head = {kind, who->tree, who->pid, small, bpf_ktime_get_ns(), second};
    send(who->tree, &head, sizeof(head));
}

static void say_opaque(struct member *who)
{
    if (!who->said_opaque)
        send_head(who, KIND_OPAQUE, 0, 0);
    who->said_opaque = 1;
}

static void add_to_tally(struct member *who, struct tally_key *key, struct tally *tally,
                         struct deed *deed)
{
    tally->total += deed->bytes;
    if (deed->end == UNKNOWN || deed->end < deed->bytes)
        return;
    u64 start = deed->end - deed->bytes;
    if (start != tally->end || !tally->ranges) {
        if (++tally->ranges > MAX_RANGES)
            return;
        if (tally->ranges > 1) {
            struct range_record closed = {
                {KIND_RANGE, who->tree, who->pid, 0, tally->start, tally->end}, *key};
            send(who->tree, &closed, sizeof(closed));
        }
        tally->start = start;
    }
    tally->end = deed->end;
}

/* The nearest anchor above a name, or 0, and how many names lie below it. */
static u32 find_anchor(u64 dentry, u32 *depth)
{
#pragma nounroll
    for (u32 steps = 1; steps <= MAX_DEPTH; steps++) {
        u64 parent = word(dentry + DENTRY_PARENT);
        if (parent == dentry || !parent)
            break;
        dentry = parent;
        u32 *anchor = anchors.lookup(&parent);
        if (anchor) {
            *depth = steps;
            return *anchor;
        }
    }
    return 0;
}

static void send_file(struct member *who, struct tally_key *key, struct deed *deed, u32 slot)
{
    struct file_record *record = scratch.lookup(&slot);
    if (!record)
        return;
    /* Kept in map memory, so that the verifier does not walk the second loop once per depth. */
    volatile u32 *depth = &record->head.kind;
    *depth = 0;
    u32 anchor = find_anchor(deed->dentry, (u32 *)depth);
    /* A marked file outside every anchor may be a watched one under another name. */
    if (!anchor && !has_mark(deed->inode, FILE_MARK) &&
        !has_mark(word(word(deed->dentry + DENTRY_PARENT) + DENTRY_INODE), FOLDER_MARK))
        return;
    if (!trees.lookup(&who->tree))
        return;

    volatile u64 *used = &record->head.second;
    *used = 0;
    u64 dentry = deed->dentry;
#pragma nounroll
    for (u32 step = 0; step < MAX_DEPTH && step < *depth; step++) {
        u64 at = *used;
        if (at >= PATH_BYTES)
            break;
        *used = at + bpf_probe_read_kernel_str(record->names + at, 256,
                                               (void *)word(dentry + DENTRY_NAME));
        dentry = word(dentry + DENTRY_PARENT);
    }
    u64 length = *used;
    if (length >= PATH_BYTES) {
        count_loss(who->tree, false);
        return;
    }

    u64 sampled = deed->bytes;
    if (sampled > SAMPLE_BYTES)
        sampled = SAMPLE_BYTES;
    if (!deed->buffer || read_user(record->sample, sampled, (void *)deed->buffer))
        sampled = 0;
    record->head = (struct head){
        deed->kind, who->tree, who->pid, anchor, word(deed->inode + INODE_NUMBER), sampled};
    record->key = *key;

    struct tally first = {deed->bytes};
    if (deed->end != UNKNOWN && deed->end >= deed->bytes)
        first = (struct tally){deed->bytes, deed->end - deed->bytes, deed->end, 1};
    if (ring.ringbuf_output(record, __builtin_offsetof(struct file_record, names) + length,
                            BPF_RB_NO_WAKEUP))
        count_loss(who->tree, true);
    else if (tallies.update(key, &first))
        count_loss(who->tree, false);
}

/* The first deed of its kind on a file is sent; the rest are summed here. */
static void report(struct member *who, struct deed *deed, u32 slot)
{
    if (file_type(deed->inode) != S_IFREG)
        return;
    /* Another pass may remove the control file under a supervisor that is writing it. */
    if (!half(deed->inode + INODE_LINKS) && !who->supervisor)
        return;
    struct tally_key key = {
        bpf_get_current_task(), who->born, deed->inode,
        word(deed->dentry + DENTRY_HASH) ^ word(deed->dentry + DENTRY_PARENT),
        half(deed->inode + INODE_GENERATION), deed->kind};
    struct tally *tally = tallies.lookup(&key);
    if (tally)
        add_to_tally(who, &key, tally, deed);
    else
        send_file(who, &key, deed, slot);
}

static bool on_file(struct deed *deed, u32 kind, u64 file)
{
    deed->kind = kind;
    deed->inode = word(file + FILE_INODE);
    deed->dentry = word(file + FILE_DENTRY);
    return file != 0;
}

/* A write of `result` bytes at `offset`, or at the file's position if that is UNKNOWN. */
static bool on_write(struct deed *deed, u32 fd, long result, u64 offset)
{
    u64 file = file_of(fd);
    if (!result || result == -EFBIG || !is_writable(file))
        return false;
    /* Other failures, such as a full disk, can come after the mtime has been set. */
    if (result < 0)
        return on_file(deed, KIND_EXPOSE, file);
    deed->bytes = result;
    if (offset == UNKNOWN)
        deed->end = word(file + FILE_POS);
    else if (!(half(file + FILE_FLAGS) & O_APPEND))
        deed->end = offset + result;
    return on_file(deed, KIND_WRITE, file);
}

static bool on_open(struct deed *deed, u32 fd, u64 flags)
{
    u64 file = file_of(fd);
    u32 mode = half(file + FILE_MODE);
    if (mode & FMODE_CREATED)
        return on_file(deed, KIND_CREATE, file);
    if (!(mode & FMODE_WRITE))
        return false;
    return on_file(deed, flags & O_TRUNC ? KIND_TRUNCATE : KIND_OPEN, file);
}

static bool by_path(struct member *who, struct deed *deed, u32 kind, u64 inode, bool placed)
{
    if (!placed && !who->said_unplaced) {
        send_head(who, KIND_UNPLACED, 0, 0);
        who->said_unplaced = 1;
    }
    deed->kind = kind;
    deed->inode = inode;
    deed->dentry = newest_name(inode);
    return deed->dentry != 0;
}

/*
 * The first marked file among completed libaio writes. Without volatile, the compiler folds the
 * loop's two bounds into one that Linux 6.1 cannot verify.
 */
static u64 aio_written(u64 events, volatile long count)
{
#pragma nounroll
    for (int index = 0; index < AIO_BATCH && index < count; index++, events += 32) {
        u64 command = user_word(user_word(events + 8) + 16);
        u16 opcode = command;
        if ((opcode != 1 && opcode != 8) || (long)user_word(events + 16) <= 0)
            continue;
        u64 file = file_of(command >> 32);
        if (is_writable(file) && has_mark(word(file + FILE_INODE), FILE_MARK))
            return file;
    }
    return 0;
}

static bool is_write_call(int call)
{
    return call == NR_write || call == NR_writev || call == NR_pwrite64 || call == NR_pwritev ||
           call == NR_pwritev2 || call == NR_sendfile || call == NR_splice ||
           call == NR_copy_file_range;
}

static bool is_touch_call(int call)
{
    return call == NR_utime || call == NR_utimes || call == NR_futimesat || call == NR_utimensat;
}

static bool is_naming_call(int call)
{
    return call == NR_rename || call == NR_renameat || call == NR_renameat2 || call == NR_link ||
           call == NR_linkat || call == NR_mknod || call == NR_mknodat;
}

static bool read_write_call(struct deed *deed, u64 regs, int call, long result)
{
    u64 fd = word(regs + CALL_ARG0), offset = UNKNOWN;
    bool ranged = true;
    if (call == NR_write || call == NR_pwrite64)
        deed->buffer = word(regs + CALL_ARG1);
    if (call == NR_pwrite64 || call == NR_pwritev)
        offset = word(regs + CALL_ARG3);
    if (call == NR_splice || call == NR_copy_file_range) {
        fd = word(regs + CALL_ARG2);
        ranged = !word(regs + CALL_ARG3);
    }
    bool found = on_write(deed, fd, result, offset);
    /* pwritev2 can append by a flag of its own. */
    if (!ranged || call == NR_pwritev2)
        deed->end = UNKNOWN;
    return found;
}

static bool read_call(struct member *who, struct deed *deed, u64 regs, int call, long result)
{
    u64 dirtied = who->dirtied;
    bool placed = who->placed;
    who->dirtied = who->placed = 0;
    if (is_write_call(call))
        return read_write_call(deed, regs, call, result);
    if (result < 0)
        return false;
    if (call == NR_utimensat) {
        u64 times = word(regs + CALL_ARG2);
        if (times && user_word(times + 24) == UTIME_OMIT)
            return false;
        if (!word(regs + CALL_ARG1))
            return on_file(deed, KIND_TOUCH, file_of(word(regs + CALL_ARG0)));
    }
    if (is_touch_call(call) || is_naming_call(call) || call == NR_truncate) {
        u32 kind = is_touch_call(call) ? KIND_TOUCH : KIND_ARRIVE;
        return by_path(who, deed, call == NR_truncate ? KIND_TRUNCATE : kind, dirtied, placed);
    }

    u64 file;
    switch (call) {
    case NR_open:
        return on_open(deed, result, word(regs + CALL_ARG1));
    case NR_creat:
        return on_open(deed, result, O_TRUNC);
    case NR_openat:
    case NR_open_by_handle_at:
        return on_open(deed, result, word(regs + CALL_ARG2));
    case NR_openat2:
        return on_open(deed, result, user_word(word(regs + CALL_ARG2)));
    case NR_ftruncate:
    case NR_fallocate:
        file = file_of(word(regs + CALL_ARG0));
        return is_writable(file) &&
               on_file(deed, call == NR_ftruncate ? KIND_TRUNCATE : KIND_ALTER, file);
    case NR_mmap:
        /* Whatever its protection, since mprotect can make it writable later. */
        if ((word(regs + CALL_ARG3) & (MAP_SHARED | MAP_ANONYMOUS)) != MAP_SHARED)
            return false;
        file = file_of(word(regs + CALL_ARG4));
        return is_writable(file) && on_file(deed, KIND_EXPOSE, file);
    case NR_io_getevents:
    case NR_io_pgetevents:
        return on_file(deed, KIND_ALTER, aio_written(word(regs + CALL_ARG3), result));
    case NR_io_submit:
    case NR_io_uring_setup:
    case NR_io_uring_enter:
        say_opaque(who);
    }
    return false;
}

static bool in_foreign_call(int call)
{
    return (half(bpf_get_current_task() + TASK_COMPAT) & COMPAT_BIT) || call >= X32_CALL;
}

static struct birth *birth_slot(u64 inode)
{
    u32 slot = word(inode + INODE_NUMBER) % BIRTH_SLOTS;
    return births.lookup(&slot);
}

/* Wherever the file is, since its folder may be moved into a watched one. */
static void note_birth(struct member *who, struct deed *deed)
{
    struct birth *birth = birth_slot(deed->inode);
    if (birth)
        *birth = (struct birth){deed->inode, word(deed->dentry + DENTRY_PARENT),
                                half(deed->inode + INODE_GENERATION), who->pid};
}

/* Run by the tracer itself: the member that created a file in its present folder, or 0. */
int find_maker(struct bpf_raw_tracepoint_args *ctx)
{
    u64 file = file_of(ctx->args[0]);
    u64 inode = word(file + FILE_INODE);
    struct birth *birth = birth_slot(inode);
    if (!birth || birth->inode != inode || birth->generation != half(inode + INODE_GENERATION))
        return 0;
    return birth->folder == word(word(file + FILE_DENTRY) + DENTRY_PARENT) ? birth->pid : 0;
}

/* Run by the tracer itself, so it also learns the tracer's pid namespace. */
int set_anchor(struct bpf_raw_tracepoint_args *ctx)
{
    u32 zero = 0, anchor = ctx->args[1];
    u64 pid = word(bpf_get_current_task() + TASK_PID);
    struct view view = {half(pid + PID_LEVEL)};
    view.namespace = word(pid + PID_NUMBERS + UPID_SIZE * view.level + UPID_NS);
    views.update(&zero, &view);

    u64 dentry = word(file_of(ctx->args[0]) + FILE_DENTRY);
    if (anchor)
        return anchors.update(&dentry, &anchor) != 0;
    anchors.delete(&dentry);
    return 0;
}

int on_rename(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    u32 pid = visible_pid(task);
    u32 *tree = supervisors.lookup(&pid);
    if (!tree)
        return 0;
    struct member supervisor = {};
    supervisor.born = bpf_ktime_get_ns();
    supervisor.tree = *tree;
    supervisor.pid = pid;
    supervisor.supervisor = 1;
    members.update(&task, &supervisor);
    return 0;
}

int on_fork(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = ctx->args[0];
    bool thread = ctx->args[1] & CLONE_THREAD;
    struct member *parent = current_member();
    if (parent && !trees.lookup(&parent->tree))
        parent = NULL;
    if (!parent && thread)
        return 0;

    struct member child = {};
    child.pid = visible_pid(task);
    u32 slot = child.pid % PID_SLOTS;
    struct departure *last = departures.lookup(&slot);
    if (last && last->pid != child.pid)
        last = NULL;
    if (!parent) {
        if (last && last->was_member) {
            last->was_member = 0;
            send_head(&child, KIND_REUSE, 0, 0);
        }
        return 0;
    }
    child.tree = parent->tree;
    child.born = bpf_ktime_get_ns();
    if (members.update(&task, &child))
        count_loss(child.tree, false);
    else if (!thread)
        send_head(&child, KIND_FORK, parent->pid, last ? last->at : 0);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *ctx)
{
    u32 slot = IN_EXEC;
    struct member *who = current_member();
    if (!who || !trees.lookup(&who->tree))
        return 0;
    struct exec_record *record = (struct exec_record *)scratch.lookup(&slot);
    if (!record)
        return 0;
    record->head = (struct head){KIND_EXEC, who->tree, who->pid};
    bpf_get_current_comm(record->comm, sizeof(record->comm));
    u64 memory = word(bpf_get_current_task() + TASK_MM);
    u64 start = word(memory + MM_ARG_START);
    u64 length = word(memory + MM_ARG_END) - start;
    if (length > ARGV_BYTES)
        length = ARGV_BYTES;
    if (read_user(record->argv, length, (void *)start))
        length = 0;
    send(who->tree, record, __builtin_offsetof(struct exec_record, argv) + length);
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    struct member *who = members.lookup(&task);
    if (!half(word(task + TASK_SIGNAL) + SIGNAL_LIVE)) {
        struct departure now = {bpf_ktime_get_ns(), visible_pid(task), who != NULL};
        u32 slot = now.pid % PID_SLOTS;
        departures.update(&slot, &now);
        if (who)
            send_head(who, KIND_EXIT, 0, 0);
    }
    if (who)
        members.delete(&task);
    return 0;
}

int on_call_end(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who)
        return 0;
    u64 regs = ctx->args[0];
    int call = half(regs + CALL_NUMBER);
    struct deed deed = {.end = UNKNOWN};
    if (in_foreign_call(call)) {
        say_opaque(who);
        return 0;
    }
    if (!read_call(who, &deed, regs, call, ctx->args[1]))
        return 0;
    if (deed.kind == KIND_CREATE)
        note_birth(who, &deed);
    report(who, &deed, IN_CALL);
    return 0;
}

/* Calls by path leave no descriptor behind, so the filesystem must say which file they changed. */
int on_inode_dirty(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who)
        return 0;
    u64 inode = ctx->args[0];
    u32 type = file_type(inode);
    if (type == S_IFREG && !who->dirtied)
        who->dirtied = inode;
    if (type == S_IFREG || type == S_IFDIR)
        who->placed = 1;
    return 0;
}

int on_buffer_dirty(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who)
        return 0;
    int call = current_call();
    if (is_write_call(call))
        return 0;
    struct deed deed = {.end = UNKNOWN};
    deed.kind = call == NR_io_submit ? KIND_ALTER : KIND_STORE;
    deed.inode = word(word(word(ctx->args[0] + BUFFER_FOLIO) + FOLIO_MAPPING) + MAPPING_HOST);
    deed.dentry = newest_name(deed.inode);
    if (deed.dentry)
        report(who, &deed, IN_BUFFER);
    return 0;
}

int on_uring_done(struct bpf_raw_tracepoint_args *ctx)
{
    struct member *who = current_member();
    if (!who || !REQUEST_RESULT)
        return 0;
    u64 request = ctx->args[1];
    u8 opcode = half(request + REQUEST_OPCODE);
    int result = half(request + REQUEST_RESULT);
    /* WRITEV, WRITE_FIXED, WRITE and WRITEV_FIXED */
    if (result <= 0 || (opcode != 2 && opcode != 5 && opcode != 23 && opcode != 61))
        return 0;
    struct deed deed = {.bytes = result, .end = UNKNOWN};
    if (on_file(&deed, KIND_WRITE, word(request + REQUEST_FILE)))
        report(who, &deed, IN_URING);
    return 0;
}

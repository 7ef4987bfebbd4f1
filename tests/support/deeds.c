/* File operations that a shell cannot do: deeds OPERATION FILE. Each write is the 6 bytes of LINE. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <linux/sched.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define LINE "alive\n"
#define SIZE 6
#define IS(name) (!strcmp(operation, name))

static long must(long result)
{
    if (result < 0) {
        perror("deeds");
        exit(1);
    }
    return result;
}

static void *append(void *path)
{
    int fd = must(open(path, O_WRONLY | O_APPEND));
    must(write(fd, LINE, SIZE));
    close(fd);
    return NULL;
}

static void *map(int fd, size_t size, off_t offset)
{
    return (void *)must((long)mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset));
}

static void write_by_uring(int fd, int flags)
{
    struct io_uring_params p = {0};
    int ring = must(syscall(SYS_io_uring_setup, 1, &p));
    char *queue = map(ring, p.sq_off.array + 4, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = map(ring, sizeof(*entry), IORING_OFF_SQES);
    *entry = (struct io_uring_sqe){
        .opcode = IORING_OP_WRITE, .flags = flags, .fd = fd, .addr = (long)LINE, .len = SIZE};
    __atomic_store_n((unsigned *)(queue + p.sq_off.tail), 1, __ATOMIC_RELEASE);
    must(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
}

static void write_by_aio(int fd)
{
    aio_context_t context = 0;
    struct iocb request = {
        .aio_lio_opcode = IOCB_CMD_PWRITE, .aio_fildes = fd, .aio_buf = (long)LINE, .aio_nbytes = SIZE};
    struct iocb *requests = &request;
    struct io_event event;
    must(syscall(SYS_io_setup, 1, &context));
    must(syscall(SYS_io_submit, context, 1, &requests));
    must(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
}

/* Say that it has written, and close two seconds later, as a process does that is short of CPU. */
static void write_by_aio_then_spin(int fd)
{
    write_by_aio(fd);
    must(write(STDOUT_FILENO, "\n", 1));
    for (alarm(2);;)
        sched_yield();
}

static int pipe_ends[2];

static void *fill_pipe(void *unused)
{
    static char megabyte[1 << 20];
    must(write(pipe_ends[1], megabyte, sizeof(megabyte)));
    return NULL;
}

/* While one thread is blocked writing to a pipe, its descriptor comes to mean the file. */
static void swap_descriptor(int fd)
{
    static char buffer[1 << 16];
    pthread_t thread;
    must(pipe(pipe_ends));
    pthread_create(&thread, NULL, fill_pipe, NULL);
    long left = (1 << 20) - must(read(pipe_ends[0], buffer, 1));
    must(dup2(fd, pipe_ends[1]));
    while (left)
        left -= must(read(pipe_ends[0], buffer, sizeof(buffer)));
    pthread_join(thread, NULL);
}

/* Dirty another file's inode by a page fault, then set this file's mtime by path. */
static void fault_then_touch(char *path, char *other)
{
    *(char *)map(must(open(other, O_RDWR)), 1, 0) = 'x';
    must(utimensat(AT_FDCWD, path, NULL, 0));
}

/* Keep storing through a mapping, with the descriptor closed, until the parent has gone. */
static void keep_storing(int fd)
{
    char *view = map(fd, SIZE, 0);
    close(fd);
    for (int parent = getppid(); getppid() == parent; usleep(5000)) {
        view[0]++;
        msync(view, SIZE, MS_SYNC);
    }
}

/* deeds noise PER_SECOND FILE...: append to the files in turn, until the parent has gone. */
static void make_noise(int rate, int count, char **paths)
{
    int parent = getppid(), batch = rate / 500 + 1;
    struct timespec next;
    clock_gettime(CLOCK_MONOTONIC, &next);
    for (long turn = 0; getppid() == parent;) {
        for (int done = 0; done < batch; done++) {
            int fd = open(paths[turn++ % count], O_WRONLY | O_APPEND);
            if (fd >= 0 && write(fd, "noise\n", 6) >= 0)
                close(fd);
        }
        next.tv_nsec += 1000000000L / rate * batch;
        next.tv_sec += next.tv_nsec / 1000000000;
        next.tv_nsec %= 1000000000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
    }
}

int main(int argc, char **argv)
{
    char *operation = argv[1], *path = argv[2];
    long count = argc > 3 ? atol(argv[3]) : 1;
    pthread_t thread;
    if (IS("noise"))
        make_noise(atoi(argv[2]), argc - 3, argv + 3);
    else if (IS("append"))
        append(path);
    else if (IS("thread"))
        pthread_create(&thread, NULL, append, path), pthread_join(thread, NULL);
    else if (IS("children"))
        while (count--) {
            if (!must(fork()))
                append(path), _exit(0);
            wait(NULL);
        }
    else if (IS("hop")) /* a new pid and session at every step, for `count` steps */
        while (count-- && !must(fork()))
            setsid();
    else if (IS("exchange"))
        must(renameat2(AT_FDCWD, path, AT_FDCWD, argv[3], RENAME_EXCHANGE));
    else if (IS("to-link")) /* one process, so that fanotify may merge the two reports */
        must(unlink(path)), must(symlink(argv[3], path));
    else if (IS("truncate"))
        must(truncate(path, 1));
    else if (IS("atime"))
        must(utimensat(AT_FDCWD, path, (struct timespec[]){{0, UTIME_NOW}, {0, UTIME_OMIT}}, 0));
    else if (IS("utime"))
        must(utimensat(AT_FDCWD, path, NULL, 0));
    else if (IS("fault-then-touch"))
        fault_then_touch(path, argv[3]);
    else if (IS("mmap-as-pid")) { /* needs root */
        pid_t pid = count;
        struct clone_args as_pid = {.exit_signal = SIGCHLD, .set_tid = (long)&pid, .set_tid_size = 1};
        if (!must(syscall(SYS_clone3, &as_pid, sizeof(as_pid))))
            memcpy(map(must(open(path, O_RDWR)), SIZE, 0), LINE, SIZE);
        wait(NULL);
    } else if (IS("nameless")) /* the path is a folder */
        must(write(must(open(path, O_TMPFILE | O_WRONLY, 0600)), LINE, SIZE));
    else if (IS("replace")) /* put a new file in its place, for ever */
        for (char draft[4096]; snprintf(draft, sizeof(draft), "%s.new", path);) {
            close(must(creat(draft, 0644)));
            must(rename(draft, path));
        }
    else if (IS("files")) /* make `count` files whose names begin with the path */
        while (count--) {
            char name[4096];
            snprintf(name, sizeof(name), "%s%ld", path, count);
            close(must(creat(name, 0644)));
        }
    else {
        int fd = must(open(path, IS("lines") || IS("writev") ? O_WRONLY | O_APPEND : O_RDWR));
        if (IS("lines"))
            while (count--)
                must(write(fd, LINE, SIZE));
        else if (IS("writev"))
            must(writev(fd, (struct iovec[]){{LINE, 2}, {LINE + 2, SIZE - 2}}, 2));
        else if (IS("pwrite"))
            must(pwrite(fd, LINE, SIZE, 0));
        else if (IS("sendfile"))
            must(sendfile(fd, must(open(argv[0], O_RDONLY)), NULL, SIZE));
        else if (IS("uring") || IS("uring-worker"))
            write_by_uring(fd, IS("uring") ? 0 : IOSQE_ASYNC);
        else if (IS("aio"))
            write_by_aio(fd);
        else if (IS("slow-aio"))
            write_by_aio_then_spin(fd);
        else if (IS("mmap"))
            memcpy(map(fd, SIZE, 0), LINE, SIZE);
        else if (IS("map-only"))
            return *(volatile char *)map(fd, SIZE, 0) == 0;
        else if (IS("read-into-map"))
            must(read(must(open(argv[0], O_RDONLY)), map(fd, SIZE, 0), SIZE));
        else if (IS("keep-storing"))
            keep_storing(fd);
        else if (IS("swap-descriptor"))
            swap_descriptor(fd);
        else if (IS("bad-buffer"))
            return syscall(SYS_write, fd, 8, SIZE) >= 0;
        else if (IS("bad-fallocate")) /* more than a small filesystem has */
            return fallocate(fd, 0, 0, 2L << 30) >= 0;
        else if (IS("send-from"))
            must(sendfile(must(open("/dev/null", O_WRONLY)), fd, NULL, SIZE));
        else
            return 64;
    }
    return 0;
}

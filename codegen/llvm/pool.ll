; The threads that run kernels' parallel loops. See threads.py.
;
; A launch publishes a job by raising @jobs, does task 0 itself, and waits until each worker has
; done the task with its own number. An idle worker yields for a while, and then sleeps.

; What TVM's code expects of a group of tasks: a barrier, which no kernel uses, and their number.
%Group = type { ptr, i32 }
%Job = type { ptr, ptr, %Group, i32 }  ; a function, its closure, the group, and whether it failed
%Opaque = type [128 x i8]         ; room for a mutex or a condition on any system

@job = internal global %Job zeroinitializer, align 128
@jobs = internal global i32 0, align 128
@unfinished = internal global i32 0, align 128
@sleepers = internal global i32 0, align 128
@threads = internal global i32 1, align 128
@spins = internal global i64 0
@borrowed = internal global ptr null  ; the address of borrowing.py's variable
@turn = internal global %Opaque zeroinitializer, align 128  ; held for a whole launch
@sleep = internal global %Opaque zeroinitializer, align 128
@wake = internal global %Opaque zeroinitializer, align 128
@error = private constant [13 x i8] c"RuntimeError\00"
@message = private constant [26 x i8] c"a kernel's thread failed.\00"

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

; Takes the place of TVMBackendParallelLaunch.
define internal i32 @launch(ptr %function, ptr %closure, i32 %ignored) {
  %alone = alloca %Group
  %own = alloca %Job
  %threads = load i32, ptr @threads
  %workers = sub i32 %threads, 1
  %has_workers = icmp ne i32 %workers, 0
  br i1 %has_workers, label %choose, label %serial
serial:
  store %Group { ptr null, i32 1 }, ptr %alone
  %status = call i32 %function(i32 0, ptr %alone, ptr %closure)
  ret i32 %status
choose:
  %variable = load ptr, ptr @borrowed
  %parallel_for = load atomic ptr, ptr %variable monotonic, align 8
  %is_borrowed = icmp ne ptr %parallel_for, null
  br i1 %is_borrowed, label %borrow, label %publish
borrow:
  %with_function = insertvalue %Job zeroinitializer, ptr %function, 0
  %with_closure = insertvalue %Job %with_function, ptr %closure, 1
  %with_tasks = insertvalue %Job %with_closure, i32 %threads, 2, 1
  store %Job %with_tasks, ptr %own
  %tasks = zext i32 %threads to i64
  %refused = call i32 %parallel_for(i64 0, i64 %tasks, i64 1, ptr @run_tasks, ptr %own)
  %their_failure = getelementptr %Job, ptr %own, i32 0, i32 3
  %has_failed = load i32, ptr %their_failure
  %faults = or i32 %refused, %has_failed
  %is_faultless = icmp eq i32 %faults, 0
  br i1 %is_faultless, label %succeed, label %raise
publish:
  call i32 @pthread_mutex_lock(ptr @turn)
  store ptr %function, ptr @job
  store ptr %closure, ptr getelementptr (%Job, ptr @job, i32 0, i32 1)
  store i32 %threads, ptr getelementptr (%Job, ptr @job, i32 0, i32 2, i32 1)
  store i32 %workers, ptr @unfinished
  store i32 0, ptr getelementptr (%Job, ptr @job, i32 0, i32 3)
  atomicrmw add ptr @jobs, i32 1 seq_cst
  %sleepers = load atomic i32, ptr @sleepers seq_cst, align 4
  %any_asleep = icmp ne i32 %sleepers, 0
  br i1 %any_asleep, label %wake, label %work
wake:
  call i32 @pthread_mutex_lock(ptr @sleep)
  call i32 @pthread_mutex_unlock(ptr @sleep)  ; so that all who were counted are now waiting
  call i32 @pthread_cond_broadcast(ptr @wake)
  br label %work
work:
  call void @run_task(i32 0, ptr @job)
  br label %wait
wait:
  %unfinished = load atomic i32, ptr @unfinished acquire, align 4
  %all_done = icmp eq i32 %unfinished, 0
  br i1 %all_done, label %finish, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
finish:
  %failed = load i32, ptr getelementptr (%Job, ptr @job, i32 0, i32 3)
  call i32 @pthread_mutex_unlock(ptr @turn)
  %all_well = icmp eq i32 %failed, 0
  br i1 %all_well, label %succeed, label %raise
succeed:
  ret i32 0
raise:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @error, ptr @message)
  ret i32 -1
}

define internal void @run_task(i32 %number, ptr %job) {
  %function = load ptr, ptr %job
  %closure_field = getelementptr %Job, ptr %job, i32 0, i32 1
  %closure = load ptr, ptr %closure_field
  %group = getelementptr %Job, ptr %job, i32 0, i32 2
  %status = call i32 %function(i32 %number, ptr %group, ptr %closure)
  %is_well = icmp eq i32 %status, 0
  br i1 %is_well, label %done, label %fail
fail:
  %failed = getelementptr %Job, ptr %job, i32 0, i32 3
  store atomic i32 1, ptr %failed monotonic, align 4
  br label %done
done:
  ret void
}

; What a borrowed thread does. Its range is never empty.
define internal void @run_tasks(i64 %begin, i64 %end, ptr %job) {
start:
  br label %next
next:
  %task = phi i64 [ %begin, %start ], [ %following, %next ]
  %number = trunc i64 %task to i32
  call void @run_task(i32 %number, ptr %job)
  %following = add i64 %task, 1
  %is_more = icmp slt i64 %following, %end
  br i1 %is_more, label %next, label %done
done:
  ret void
}

; Returns once @jobs is no longer %done.
define internal void @await_job(i32 %done) {
start:
  %spins = load i64, ptr @spins
  br label %look
look:
  %spun = phi i64 [ 0, %start ], [ %spun_more, %yield ]
  %jobs = load atomic i32, ptr @jobs acquire, align 4
  %is_idle = icmp eq i32 %jobs, %done
  br i1 %is_idle, label %idle, label %found
idle:
  %is_patient = icmp ult i64 %spun, %spins
  br i1 %is_patient, label %yield, label %lie_down
yield:
  call i32 @sched_yield()
  %spun_more = add i64 %spun, 1
  br label %look
lie_down:
  call i32 @pthread_mutex_lock(ptr @sleep)
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  br label %look_again
look_again:
  %jobs_now = load atomic i32, ptr @jobs seq_cst, align 4
  %is_still_idle = icmp eq i32 %jobs_now, %done
  br i1 %is_still_idle, label %sleep, label %get_up
sleep:
  call i32 @pthread_cond_wait(ptr @wake, ptr @sleep)
  br label %look_again
get_up:
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @sleep)
  br label %found
found:
  ret void
}

define internal ptr @worker(ptr %argument) {
start:
  %number = ptrtoint ptr %argument to i32
  br label %serve
serve:
  %done = phi i32 [ 0, %start ], [ %done_more, %serve ]
  call void @await_job(i32 %done)
  call void @run_task(i32 %number, ptr @job)
  atomicrmw sub ptr @unfinished, i32 1 release
  %done_more = add i32 %done, 1
  br label %serve
}

; The rest is called through TVM, which passes each value in this form.
%Value = type { i32, i32, i64 }  ; its kind, 1 for an integer; padding; the value

; start(threads, spins, borrowed) makes as many threads as the system grants, and returns @launch.
define i32 @__tvm_ffi_start(ptr %module, ptr %arguments, i32 %count, ptr %result) {
start:
  %handle = alloca ptr
  %first = getelementptr %Value, ptr %arguments, i32 0, i32 2
  %second = getelementptr %Value, ptr %arguments, i32 1, i32 2
  %third = getelementptr %Value, ptr %arguments, i32 2, i32 2
  %borrowed = load ptr, ptr %third
  store ptr %borrowed, ptr @borrowed
  %wanted = load i64, ptr %first
  %spins = load i64, ptr %second
  store i64 %spins, ptr @spins
  call i32 @pthread_mutex_init(ptr @turn, ptr null)
  call i32 @pthread_mutex_init(ptr @sleep, ptr null)
  call i32 @pthread_cond_init(ptr @wake, ptr null)
  br label %next
next:
  %threads = phi i64 [ 1, %start ], [ %more, %create ]
  %is_enough = icmp uge i64 %threads, %wanted
  br i1 %is_enough, label %done, label %create
create:
  %number = inttoptr i64 %threads to ptr
  %status = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %number)
  %more = add i64 %threads, 1
  %is_granted = icmp eq i32 %status, 0
  br i1 %is_granted, label %next, label %done
done:
  %granted = trunc i64 %threads to i32
  store i32 %granted, ptr @threads
  store %Value { i32 1, i32 0, i64 ptrtoint (ptr @launch to i64) }, ptr %result
  ret i32 0
}

; From now on each kernel runs where it is called, and takes no lock.
define i32 @__tvm_ffi_forget_workers(ptr %module, ptr %arguments, i32 %count, ptr %result) {
  store i32 1, ptr @threads
  ret i32 0
}

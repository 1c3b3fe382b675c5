; The thread pool and the allocator of a Linux host. pool.py adds @relax and @futex.
;
; A parallel region gives each thread a contiguous share of the range, cut into at most 16 units.
; A thread claims half of the units that are left in a share: from the front of its own, then from
; the back of the others'. The caller works too, and waits only for units that were claimed. So
; nothing depends on a worker turning up: a late one, or a lost wake-up, costs only parallelism.

%Share = type {
  i64,        ; 0 claims: threads << 16 | end << 8 | next. The units next..end are unclaimed.
  i32,        ; 1 units that have not finished, plus 256 if the caller sleeps on them
  i32,        ; 2 the largest status
  ptr,        ; 3 task
  ptr,        ; 4 closure
  i64,        ; 5 first iteration
  i64,        ; 6 iterations
  i32,        ; 7 the caller's CPU
  [76 x i8],  ;   What follows is seldom written, and so stays in its readers' caches.
  i32,        ; 9 the worker is 0 awake, 1 asleep, 2 being woken
  i32,        ; 10 whether it must restore its affinity
  i64,        ; 11 its pthread_t
  [112 x i8],
  [16 x i64]  ; 13 its affinity
}
%Pool = type {
  i64,        ; 0 whether a caller holds the pool
  i64,        ; 1 workers started
  [112 x i8],
  [1024 x %Share]
}
@pool = internal global %Pool zeroinitializer, align 128

declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @malloc(i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_getaffinity_np(i64, i64, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i64 @pthread_self()
declare i32 @sched_getcpu()
declare i32 @sched_yield()

define i32 @tracetune_parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %allowed.at = getelementptr i64, ptr %context, i64 1
  %allowed = load i64, ptr %allowed.at
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %lock, label %check.empty
check.empty:
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %nothing, label %alone
nothing:
  ret i32 0
alone:
  %own.status = call i32 %task(ptr %closure, i64 0, i64 %count, i64 0)
  ret i32 %own.status
lock:
  ; While another caller has the workers, the cores are busy anyway.
  %holder = atomicrmw xchg ptr @pool, i64 1 acquire
  %held = icmp ne i64 %holder, 0
  br i1 %held, label %alone, label %fork
fork:
  call void @deal(ptr %task, ptr %closure, i64 %count, i64 %threads)
  call void @start_workers(i64 %threads)
  call void @take_part(i64 0, i64 %threads)
  br label %join
join:
  %index = phi i64 [0, %fork], [%next, %join]
  %so.far = phi i32 [0, %fork], [%status, %join]
  %share.status = call i32 @await_share(i64 %index)
  %status = call i32 @llvm.smax.i32(i32 %so.far, i32 %share.status)
  %next = add i64 %index, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %join, label %unlock
unlock:
  store atomic i64 0, ptr @pool release, align 8
  ret i32 %status
}

; For the child of a fork, which has none of the workers.
define void @tracetune_forget_workers() nounwind {
  %end = getelementptr %Pool, ptr null, i64 1
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @pool, i8 0, i64 %bytes, i1 false)
  ret void
}

define internal void @deal(ptr %task, ptr %closure, i64 %count, i64 %threads) nounwind {
entry:
  %cpu = call i32 @sched_getcpu()
  %each = udiv i64 %count, %threads
  %spare = urem i64 %count, %threads
  %threads.bits = shl i64 %threads, 16
  br label %share
share:
  %index = phi i64 [0, %entry], [%next, %share]
  %first = phi i64 [0, %entry], [%end, %share]
  %longer = icmp ult i64 %index, %spare
  %extra = zext i1 %longer to i64
  %length = add i64 %each, %extra
  %end = add i64 %first, %length
  %units = call i64 @llvm.umin.i64(i64 %length, i64 16)
  %unfinished = trunc i64 %units to i32
  %units.bits = shl i64 %units, 8
  %claims = or i64 %threads.bits, %units.bits
  %at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %index
  %unfinished.at = getelementptr %Share, ptr %at, i64 0, i32 1
  %status.at = getelementptr %Share, ptr %at, i64 0, i32 2
  %task.at = getelementptr %Share, ptr %at, i64 0, i32 3
  %closure.at = getelementptr %Share, ptr %at, i64 0, i32 4
  %first.at = getelementptr %Share, ptr %at, i64 0, i32 5
  %length.at = getelementptr %Share, ptr %at, i64 0, i32 6
  %cpu.at = getelementptr %Share, ptr %at, i64 0, i32 7
  store atomic i32 %cpu, ptr %cpu.at monotonic, align 4
  store i32 %unfinished, ptr %unfinished.at
  store i32 0, ptr %status.at
  store ptr %task, ptr %task.at
  store ptr %closure, ptr %closure.at
  store i64 %first, ptr %first.at
  store i64 %length, ptr %length.at
  store atomic i64 %claims, ptr %at release, align 8
  %next = add i64 %index, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %share, label %done
done:
  ret void
}

define internal void @start_workers(i64 %threads) nounwind {
entry:
  %handle = alloca i64
  %started.at = getelementptr %Pool, ptr @pool, i64 0, i32 1
  br label %check
check:
  %started = load i64, ptr %started.at
  %index = add i64 %started, 1
  %wanted = icmp ult i64 %index, %threads
  br i1 %wanted, label %start, label %done
start:
  ; If the system refuses a thread, the others steal its share.
  %argument = inttoptr i64 %index to ptr
  call i32 @pthread_create(ptr %handle, ptr null, ptr @work, ptr %argument)
  store i64 %index, ptr %started.at
  br label %check
done:
  ret void
}

; Empties the thread's own share, then the others'. Threads wake each other along a binary tree.
define internal void @take_part(i64 %thread, i64 %threads) nounwind {
entry:
  %twice = shl i64 %thread, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(i64 %left, i64 %threads)
  call void @wake(i64 %right, i64 %threads)
  br label %drain
drain:
  %index = phi i64 [%thread, %entry], [%index, %drain], [%next, %onward]
  %ran = call i1 @run_some(i64 %index, i64 %thread)
  br i1 %ran, label %drain, label %onward
onward:
  %following = add i64 %index, 1
  %wraps = icmp eq i64 %following, %threads
  %next = select i1 %wraps, i64 0, i64 %following
  %round = icmp eq i64 %next, %thread
  %next.region = call i64 @region_waiting(i64 %thread)
  %called = icmp ne i64 %next.region, 0
  %stop = or i1 %round, %called
  br i1 %stop, label %done, label %drain
done:
  ret void
}

; The number of threads in the region if this share has unclaimed units, or else 0.
define internal i64 @region_waiting(i64 %index) nounwind {
  %at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %index
  %claims = load atomic i64, ptr %at monotonic, align 8
  %shifted = lshr i64 %claims, 8
  %differ = xor i64 %claims, %shifted
  %left = and i64 %differ, 255
  %none = icmp eq i64 %left, 0
  %threads = lshr i64 %claims, 16
  %result = select i1 %none, i64 0, i64 %threads
  ret i64 %result
}

; Claims units of one share and runs them. False if there were none.
define internal i1 @run_some(i64 %index, i64 %thread) nounwind {
entry:
  %at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %index
  %own = icmp eq i64 %index, %thread
  br label %look
look:
  %claims = load atomic i64, ptr %at monotonic, align 8
  %next = and i64 %claims, 255
  %shifted = lshr i64 %claims, 8
  %end = and i64 %shifted, 255
  %threads = lshr i64 %claims, 16
  %left = sub i64 %end, %next
  %some = icmp ne i64 %left, 0
  ; A straggler from a wider region has no part in this one.
  %member = icmp ult i64 %thread, %threads
  %open = and i1 %some, %member
  br i1 %open, label %claim, label %none
none:
  ret i1 false
claim:
  %rounded = add i64 %left, 1
  %taken = lshr i64 %rounded, 1
  %step = select i1 %own, i64 1, i64 -256
  %change = mul i64 %taken, %step
  %updated = add i64 %claims, %change
  %outcome = cmpxchg ptr %at, i64 %claims, i64 %updated acquire monotonic
  %won = extractvalue {i64, i1} %outcome, 1
  br i1 %won, label %run, label %look
run:
  ; The region cannot end before these units do, so its description is stable from here on.
  %unfinished.at = getelementptr %Share, ptr %at, i64 0, i32 1
  %status.at = getelementptr %Share, ptr %at, i64 0, i32 2
  %task.at = getelementptr %Share, ptr %at, i64 0, i32 3
  %closure.at = getelementptr %Share, ptr %at, i64 0, i32 4
  %task = load ptr, ptr %task.at
  %closure = load ptr, ptr %closure.at
  %back = sub i64 %end, %taken
  %from = select i1 %own, i64 %next, i64 %back
  %to = add i64 %from, %taken
  %begin = call i64 @iteration(ptr %at, i64 %from)
  %stop = call i64 @iteration(ptr %at, i64 %to)
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %stop, i64 %thread)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %finish
report:
  atomicrmw max ptr %status.at, i32 %status monotonic
  br label %finish
finish:
  %finished = trunc i64 %taken to i32
  %before = atomicrmw sub ptr %unfinished.at, i32 %finished release
  %after = sub i32 %before, %finished
  %awaited = icmp eq i32 %after, 256
  br i1 %awaited, label %tell, label %done
tell:
  call void @futex(ptr %unfinished.at, i64 129, i32 1)  ; FUTEX_WAKE_PRIVATE
  br label %done
done:
  ret i1 true
}

define internal i64 @iteration(ptr %share, i64 %unit) nounwind {
  %first.at = getelementptr %Share, ptr %share, i64 0, i32 5
  %length.at = getelementptr %Share, ptr %share, i64 0, i32 6
  %first = load i64, ptr %first.at
  %length = load i64, ptr %length.at
  ; A share of under 16 iterations has one to a unit.
  %spread = call i64 @llvm.umax.i64(i64 %length, i64 16)
  %scaled = mul i64 %unit, %spread
  %offset = lshr i64 %scaled, 4
  %result = add i64 %first, %offset
  ret i64 %result
}

; Spins for 300 us, then sleeps: the thread that holds the last units may need this core.
define internal i32 @await_share(i64 %index) nounwind {
entry:
  %unfinished.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %index, i32 1
  %status.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %index, i32 2
  %since = alloca i64
  store i64 0, ptr %since
  br label %look
look:
  %spins = phi i64 [1, %entry], [%more.spins, %spin], [%more.spins, %clock], [0, %sleep]
  %word = load atomic i32, ptr %unfinished.at acquire, align 4
  %unfinished = and i32 %word, 255
  %finished = icmp eq i32 %unfinished, 0
  br i1 %finished, label %done, label %spin
spin:
  call void @relax()
  %more.spins = add i64 %spins, 1
  %phase = and i64 %spins, 127
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %look
clock:
  %waited = call i64 @nanoseconds_since(ptr %since)
  %long = icmp ugt i64 %waited, 300000
  br i1 %long, label %sleep, label %look
sleep:
  %marked = or i32 %word, 256
  cmpxchg ptr %unfinished.at, i32 %word, i32 %marked monotonic monotonic
  call void @futex(ptr %unfinished.at, i64 128, i32 %marked)  ; FUTEX_WAIT_PRIVATE
  br label %look
done:
  %status = load i32, ptr %status.at
  ret i32 %status
}

; A worker. It spins for 1 ms after its last region, and from 50 us on offers its core to others.
define internal ptr @work(ptr %argument) nounwind {
entry:
  %thread = ptrtoint ptr %argument to i64
  %cpu.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 7
  %handle.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 11
  %handle = call i64 @pthread_self()
  store i64 %handle, ptr %handle.at
  %since = alloca i64
  br label %idle
idle:
  store i64 0, ptr %since
  br label %look
look:
  %spins = phi i64 [1, %idle], [%more.spins, %spin], [%more.spins, %consider], [%more.spins, %yield]
  %threads = call i64 @region_waiting(i64 %thread)
  %called = icmp ne i64 %threads, 0
  br i1 %called, label %run, label %spin
run:
  call void @take_part(i64 %thread, i64 %threads)
  br label %idle
spin:
  call void @relax()
  %more.spins = add i64 %spins, 1
  %phase = and i64 %spins, 127
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %look
clock:
  %waited = call i64 @nanoseconds_since(ptr %since)
  %long = icmp ugt i64 %waited, 1000000
  ; On the caller's core it is only in the way. The next wake-up moves it.
  %cpu = call i32 @sched_getcpu()
  %callers = load atomic i32, ptr %cpu.at monotonic, align 4
  %in.the.way = icmp eq i32 %cpu, %callers
  %tired = or i1 %long, %in.the.way
  br i1 %tired, label %rest, label %consider
consider:
  %polite = icmp ugt i64 %waited, 50000
  br i1 %polite, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
rest:
  call void @sleep_until_woken(i64 %thread)
  br label %idle
}

define internal void @sleep_until_woken(i64 %thread) nounwind {
entry:
  %state.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 9
  %steered.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 10
  %affinity = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 13
  store i32 0, ptr %steered.at
  store atomic i32 1, ptr %state.at seq_cst, align 4
  %threads = call i64 @region_waiting(i64 %thread)
  %called = icmp ne i64 %threads, 0
  br i1 %called, label %cancel, label %look
cancel:
  cmpxchg ptr %state.at, i32 1, i32 0 monotonic monotonic
  br label %look
look:
  %state = load atomic i32, ptr %state.at acquire, align 4
  %awake = icmp eq i32 %state, 0
  br i1 %awake, label %woken, label %sleep
sleep:
  call void @futex(ptr %state.at, i64 128, i32 %state)  ; FUTEX_WAIT_PRIVATE
  br label %look
woken:
  %steered = load i32, ptr %steered.at
  %restricted = icmp ne i32 %steered, 0
  br i1 %restricted, label %restore, label %done
restore:
  %handle = call i64 @pthread_self()
  call i32 @pthread_setaffinity_np(i64 %handle, i64 128, ptr %affinity)
  br label %done
done:
  ret void
}

; Linux likes to wake a thread on the waker's core, above all in a virtual machine, and there it
; queues for milliseconds. So that core is taken out of the worker's affinity until it is up.
define internal void @wake(i64 %thread, i64 %threads) nounwind {
entry:
  %elsewhere = alloca [16 x i64]
  %member = icmp ult i64 %thread, %threads
  br i1 %member, label %look, label %done
look:
  %state.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 9
  %state = load atomic i32, ptr %state.at monotonic, align 4
  %asleep = icmp eq i32 %state, 1
  br i1 %asleep, label %claim, label %done
claim:
  %outcome = cmpxchg ptr %state.at, i32 1, i32 2 acquire monotonic
  %won = extractvalue {i32, i1} %outcome, 1
  br i1 %won, label %inquire, label %done
inquire:
  %steered.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 10
  %handle.at = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 11
  %affinity = getelementptr %Pool, ptr @pool, i64 0, i32 3, i64 %thread, i32 13
  %handle = load i64, ptr %handle.at
  %error = call i32 @pthread_getaffinity_np(i64 %handle, i64 128, ptr %affinity)
  %known = icmp eq i32 %error, 0
  br i1 %known, label %steer, label %signal
steer:
  %cpu = call i32 @sched_getcpu()
  %position = and i32 %cpu, 1023
  %byte.index = lshr i32 %position, 3
  %bit.index = and i32 %position, 7
  %bit = shl i32 1, %bit.index
  %bit.byte = trunc i32 %bit to i8
  %others = xor i8 %bit.byte, -1
  call void @llvm.memcpy.p0.p0.i64(ptr %elsewhere, ptr %affinity, i64 128, i1 false)
  %byte.at = getelementptr i8, ptr %elsewhere, i32 %byte.index
  %byte = load i8, ptr %byte.at
  %cleared = and i8 %byte, %others
  store i8 %cleared, ptr %byte.at
  ; This fails, harmlessly, if the worker may run nowhere else.
  call i32 @pthread_setaffinity_np(i64 %handle, i64 128, ptr %elsewhere)
  store i32 1, ptr %steered.at
  br label %signal
signal:
  store atomic i32 0, ptr %state.at release, align 4
  call void @futex(ptr %state.at, i64 129, i32 1)  ; FUTEX_WAKE_PRIVATE
  br label %done
done:
  ret void
}

; The first call, which finds 0 in %since, starts the clock.
define internal i64 @nanoseconds_since(ptr %since) nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %stored = load i64, ptr %since
  %unset = icmp eq i64 %stored, 0
  %start = select i1 %unset, i64 %now, i64 %stored
  store i64 %start, ptr %since
  %elapsed = sub i64 %now, %start
  ret i64 %elapsed
}

; Memory aligned to 8 bytes or more, or null. What is lasting and large goes into huge pages, which
; spare the TLB and spread evenly over the sets of the L2 cache.
define ptr @tracetune_allocate(i64 %bytes, i64 %lasting) nounwind {
entry:
  %result = alloca ptr
  %kept = icmp ne i64 %lasting, 0
  %large = icmp uge i64 %bytes, 262144
  %huge = and i1 %kept, %large
  br i1 %huge, label %pages, label %plain
plain:
  %memory = call ptr @malloc(i64 %bytes)
  ret ptr %memory
pages:
  %padded = add i64 %bytes, 2097151
  %rounded = and i64 %padded, -2097152
  %error = call i32 @posix_memalign(ptr %result, i64 2097152, i64 %rounded)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %none, label %advise
advise:
  %aligned = load ptr, ptr %result
  call i32 @madvise(ptr %aligned, i64 %rounded, i32 14)  ; MADV_HUGEPAGE
  ret ptr %aligned
none:
  ret ptr null
}

define void @tracetune_free(ptr %memory) nounwind {
  call void @free(ptr %memory)
  ret void
}

; The allocator of a Linux host.

declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @malloc(i64)
declare i32 @posix_memalign(ptr, i64, i64)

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
  %found = icmp ne ptr %memory, null
  %very.large = icmp uge i64 %bytes, 4194304
  %worthwhile = and i1 %found, %very.large
  br i1 %worthwhile, label %advise.inside, label %done
advise.inside:
  ; Aligning it would stop malloc from handing out the same, already mapped, memory on every call.
  %beyond = getelementptr i8, ptr %memory, i64 65535
  %inside = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -65536)
  %length = sub i64 %bytes, 131072
  call i32 @madvise(ptr %inside, i64 %length, i32 14)  ; MADV_HUGEPAGE
  br label %done
done:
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

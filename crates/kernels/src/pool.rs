//! Threads that share the tasks of one job at a time, with no allocation.
//!
//! A step is thousands of jobs of some microseconds each, so idle workers spin briefly before they
//! yield and then sleep. The caller takes tasks too, and waits only for tasks that were begun: a
//! worker that gets no core holds nobody up, and `turns` keeps it from losing its core during a
//! task. Results never depend on who ran which task.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};

use anetrain_ir::{Error, Result};

use crate::turns::Turns;

/// The idle rounds spent spinning, some 0.5 ms: longer than the wait for a job's last task. To
/// yield that soon among busy processes would lose the core for a time slice at every job.
const SPINS: u32 = 20_000;

/// The same with more threads than cores, where a spinning thread keeps a busy one waiting.
const CROWDED_SPINS: u32 = 200;

/// The idle rounds that a worker then spends yielding, before it sleeps.
const YIELDS: u32 = 1000;

/// The fewest floats worth a task of their own.
const GRAIN: usize = 8192;

/// The partial sums kept at once.
const PARTIAL_SUMS: usize = 4096;

struct Job<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize, usize) + Sync),
}

/// Keeps a counter on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

#[derive(Default)]
struct Shared {
    spins: u32,
    /// Valid for whoever has claimed a task and not yet finished it.
    job: AtomicPtr<Job<'static>>,
    unclaimed: Alone<AtomicIsize>,
    unfinished: Alone<AtomicUsize>,
    started: AtomicUsize,
    sleepers: AtomicUsize,
    /// The workers that have left their core to another program for a while.
    napping: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl Shared {
    fn pause(&self, idle: &mut u32) {
        if *idle < self.spins {
            std::hint::spin_loop()
        } else {
            thread::yield_now()
        }
        *idle = idle.saturating_add(1);
    }

    fn has_work(&self) -> bool {
        self.unclaimed.0.load(SeqCst) > 0
    }

    fn drain(&self, worker: usize, mut before_task: impl FnMut()) {
        while self.has_work() {
            before_task();
            let left = self.unclaimed.0.fetch_sub(1, AcqRel);
            if left <= 0 {
                return;
            }
            // SAFETY: `Pool::run` keeps the job alive until this task is counted as finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            let task = job.tasks - left as usize;
            if catch_unwind(AssertUnwindSafe(|| (job.body)(task, worker))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.0.fetch_sub(1, Release);
        }
    }

    /// Makes the last allocation that this thread will need.
    fn start(&self) {
        crate::memory::scratch_blocks();
        self.started.fetch_add(1, Release);
    }

    fn serve(&self, worker: usize) {
        self.start();
        let (mut idle, mut turns) = (0, Turns::new());
        while !self.closing.load(Acquire) {
            if self.has_work() {
                self.drain(worker, || turns.give_way(&self.napping));
                idle = 0;
            } else if idle < self.spins + YIELDS {
                self.pause(&mut idle);
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if !self.has_work() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle = self.spins;
            }
            if idle >= self.spins {
                turns.begin();
            }
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    partial_sums: Vec<AtomicU64>,
    /// Not `Sync`, so no task and no other thread can start a second job.
    one_caller: PhantomData<Cell<()>>,
}

impl Pool {
    /// A pool of `threads`, the caller included.
    pub fn new(threads: usize) -> Result<Self> {
        let is_crowded = thread::available_parallelism().is_ok_and(|cores| threads > cores.get());
        let spins = if is_crowded { CROWDED_SPINS } else { SPINS };
        let mut pool = Self {
            shared: Arc::new(Shared { spins, ..Shared::default() }),
            workers: Vec::new(),
            partial_sums: (0..PARTIAL_SUMS).map(|_| AtomicU64::new(0)).collect(),
            one_caller: PhantomData,
        };
        for worker in 1..threads {
            let shared = pool.shared.clone();
            let spawned = thread::Builder::new().spawn(move || shared.serve(worker));
            pool.workers.push(spawned.map_err(|error| {
                Error::Device(format!("cannot start {threads} threads ({error}); ask for fewer"))
            })?);
        }
        pool.shared.start();
        while pool.shared.started.load(Acquire) < threads {
            thread::yield_now();
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// The threads that could take a task now. Only work whose result does not depend on how it is
    /// cut may be cut by this.
    pub fn threads_at_hand(&self) -> usize {
        self.threads() - self.shared.napping.load(Relaxed)
    }

    /// Calls `body(task, worker)` for every task. No two calls at once have the same `worker`.
    pub fn run(&self, tasks: usize, body: impl Fn(usize, usize) + Sync) {
        self.run_job(Job { tasks, body: &body });
    }

    fn run_job(&self, job: Job<'_>) {
        if job.tasks <= 1 || self.workers.is_empty() {
            return (0..job.tasks).for_each(|task| (job.body)(task, 0));
        }
        let shared = &self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(job.tasks, Relaxed);
        shared.unclaimed.0.store(job.tasks as isize, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().take(job.tasks - 1).for_each(|worker| worker.thread().unpark());
        }
        shared.drain(0, || ());
        let mut idle = 0;
        while shared.unfinished.0.load(Acquire) > 0 {
            shared.pause(&mut idle);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// Adds up the results of the tasks, in the order of the tasks.
    pub fn sum(&self, tasks: usize, body: impl Fn(usize) -> f64 + Sync) -> f64 {
        let mut total = 0.0;
        for first in (0..tasks).step_by(PARTIAL_SUMS) {
            let sums = &self.partial_sums[..PARTIAL_SUMS.min(tasks - first)];
            self.run(sums.len(), |task, _| sums[task].store(body(first + task).to_bits(), Relaxed));
            total += sums.iter().map(|sum| f64::from_bits(sum.load(Relaxed))).sum::<f64>();
        }
        total
    }

    /// How many tasks to make of `items` that each touch about `floats`.
    #[inline]
    pub fn tasks_for(&self, items: usize, floats: usize) -> usize {
        (items * floats / GRAIN).clamp(1, 2 * self.threads()).min(items)
    }

    /// Calls `body` on ranges that cover `items`, each of which touches about `floats`.
    pub fn split(&self, items: usize, floats: usize, body: impl Fn(Range<usize>) + Sync) {
        let tasks = self.tasks_for(items, floats);
        self.run(tasks, |task, _| body(share(items, 1, tasks, task)));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        // A worker catches the panics of its tasks, so there is no error to pass on.
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

/// Part `index` of `0..length` cut into `parts` nearly equal ones, at multiples of `unit`.
#[inline]
pub fn share(length: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let cut = |index: usize| length.min(length.div_ceil(unit) * index / parts * unit);
    cut(index)..cut(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_of_many_jobs_runs_once_on_more_threads_than_cores() {
        let pool = Pool::new(9).unwrap();
        for tasks in (0..300).map(|job| job % 40).chain([2 * PARTIAL_SUMS + 1]) {
            let sum = pool.sum(tasks, |task| (task + 1) as f64);
            assert_eq!(sum, (tasks * (tasks + 1) / 2) as f64);
        }
    }

    #[test]
    #[should_panic = "a CPU kernel panicked"]
    fn a_panic_in_a_task_reaches_the_caller() {
        Pool::new(3).unwrap().run(8, |task, _| assert_ne!(task, 5));
    }
}

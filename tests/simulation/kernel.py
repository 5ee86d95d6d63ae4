"""Threads and time, simulated in one real thread: each thread is a greenlet, and the clock jumps to the next event."""

import heapq

from greenlet import GreenletExit, getcurrent, greenlet

from dist_ckpt.runtime import Runtime

EPOCH = 1.7e9


class Kernel:
    def __init__(self, rng):
        self.rng, self.now = rng, 0.0
        self._main, self._queue, self._tasks, self._tickets = getcurrent(), [], [], 0
        self._is_over = False

    def spawn(self, process, function, delay=0.0):
        task = greenlet(function, self._main)
        task.process = process
        self._tasks.append(task)
        self.wake(task, delay)

    def wake(self, task, delay=0.0):
        """A later call replaces an earlier one."""
        task.ticket = self._tickets = self._tickets + 1
        heapq.heappush(self._queue, (self.now + delay, task.ticket, task))

    def block(self, seconds=None):
        """Let other threads run until this one is woken, or for `seconds`."""
        task = getcurrent()
        if self._is_over:
            raise GreenletExit
        task.ticket = None
        if seconds is not None:
            if not task.process.is_dead and (not self._queue or self.now + seconds < self._queue[0][0]):
                self.now += seconds
                return
            self.wake(task, seconds)
        self._main.switch()

    def run(self, seconds):
        """Until nothing is left to do, or for that long."""
        end = self.now + seconds
        while self._queue and self._queue[0][0] < end:
            when, ticket, task = heapq.heappop(self._queue)
            if ticket == task.ticket and not task.process.is_dead and not task.dead:
                self.now = when
                task.switch()

    def end(self):
        self._is_over = True
        for task in self._tasks:
            while task:
                task.throw()


class Latch:
    def __init__(self, kernel):
        self._kernel, self._is_set, self._waiting = kernel, False, []

    def set(self):
        self._is_set = True
        while self._waiting:
            self._kernel.wake(self._waiting.pop())

    def clear(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def wait(self, timeout=None):
        if self._is_set:
            return True
        task = getcurrent()
        self._waiting.append(task)
        self._kernel.block(timeout)
        if task in self._waiting:
            self._waiting.remove(task)
            return False
        return True


class Process(Runtime):
    """One rank, or one command. A dead one never runs again, so its `finally` blocks do not run either."""

    def __init__(self, kernel, name, actor=None, skew=0.0):
        self.kernel, self.name, self.actor, self.is_dead = kernel, name, actor, False
        self.fooled = set()  # the paths about which a store has lied to it
        self._skew = skew

    def time(self):
        return EPOCH + self.kernel.now + self._skew

    def monotonic(self):
        return self.kernel.now

    def sleep(self, seconds):
        if seconds:
            self.kernel.block(seconds)

    def token(self, size):
        return self.kernel.rng.randbytes(size).hex()

    def latch(self):
        return Latch(self.kernel)

    def spawn(self, function, name, *, daemon=True):
        self.kernel.spawn(self, function)

    def map(self, function, items, workers):
        """One at a time, from a random item on."""
        count = len(items)
        if count < 2:
            return [function(item) for item in items]
        first = int(self.kernel.rng.random() * count)
        results = [function(items[index - count]) for index in range(first, first + count)]
        return results[count - first :] + results[: count - first]

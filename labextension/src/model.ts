import { Notification } from '@jupyterlab/apputils';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { IDaskCluster, IStatus, request } from './api';
import { agrees, liveFeeds, othersRows, othersWork } from './consent';

type Action = 'start' | 'scale' | 'restart' | 'stop' | 'cancel';

const ERROR_MILLISECONDS = 15000;
const USUAL_COUNTS = { ps: '1', worker: '2' };
const WORDS = {
  start: ['Start', 'Starting…'],
  scale: ['Scale', 'Scaling…'],
  restart: ['Restart', 'Restarting…'],
  stop: ['Stop', 'Stopping…'],
  cancel: ['Cancel', 'Cancelling…']
} as const;

function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The sidebar's state: which Dask clusters there are, and the chosen one's snapshot. */
export class Model {
  readonly changed = new Signal<this, void>(this);
  clusters: IDaskCluster[] = [];
  status: IStatus | null = null;
  /** As typed, so that a field can be emptied and a mistake stays to be seen. */
  counts = USUAL_COUNTS;
  logs: { node: string; lines: string[] } | null = null;
  /** The action under way, if any. */
  pending = '';
  /** Why the last action failed. */
  error = '';
  /** Why the Jupyter server cannot be polled. */
  offline = '';
  /** The path of the notebook that a kernel runs, if there is one. */
  notebookOf: (kernel: string) => string | undefined = () => undefined;
  /** Whether the sidebar can be seen. */
  visible: () => boolean = () => true;

  private _chosen = '';
  /** Whether the user made that choice, and has not gone back to a notebook since. */
  private _picked = false;
  /** That of the active notebook: empty if it has none, and null without a notebook. */
  private _kernel: string | null = null;
  private _shown: string | undefined;
  private _followed = '';
  private _shape = '';
  private readonly _acting = new Set<string>();
  private readonly _poll = new Poll({
    name: 'dtf-lab',
    factory: () => this._fetch(),
    // The palette's commands need the state too, so a hidden sidebar still polls.
    frequency: { interval: 1000, backoff: true, max: 4000 },
    standby: 'when-hidden'
  });

  /** The chosen cluster, or else one on offer, which may not be `steerable`. */
  get cluster(): IDaskCluster | undefined {
    const alone = this._kernel === null && this.clusters.length === 1;
    return (
      this.clusters.find(cluster => cluster.id === this._chosen) ??
      this.clusters.find(cluster => cluster.owned || alone) ??
      this.clusters.find(cluster => !cluster.kernels.length && this._kernel === '')
    );
  }

  /** Whether commands may change it: it is this notebook's, was picked, or is nobody's. */
  get steerable(): boolean {
    const { cluster, _kernel: kernel } = this;
    if (!cluster || kernel === null || cluster.kernels.includes(kernel)) {
      return !!cluster;
    }
    const unused = !cluster.kernels.length;
    return unused || (this._picked && cluster.id === this._chosen);
  }

  get uncollected(): string[] {
    return this.status?.uncollected ?? [];
  }

  /** The counts as numbers, or null while one of them is not a whole number. */
  get jobs(): { ps: number; worker: number } | null {
    const { ps, worker } = this.counts;
    const whole = [ps, worker].every(text => /^\d+$/.test(text.trim()));
    return whole ? { ps: Number(ps), worker: Number(worker) } : null;
  }

  /** The counts of other job names, such as a chief, which a start keeps. */
  get otherJobs(): Record<string, number> {
    const counts: Record<string, number> = {};
    for (const { job } of this.status?.nodes ?? []) {
      if (!(job in USUAL_COUNTS)) {
        counts[job] = (counts[job] ?? 0) + 1;
      }
    }
    return counts;
  }

  get canScale(): boolean {
    const changed = JSON.stringify(this.jobs) !== this._shape;
    const ready = this.steerable && this.active && !this.pending;
    return ready && !!this.jobs && changed;
  }

  nameOf(cluster = this.cluster): string {
    const notebooks = cluster?.kernels.map(this.notebookOf).filter(Boolean);
    const unused = cluster?.owned ? 'the local cluster' : cluster?.address;
    return notebooks?.join(', ') || unused || '';
  }

  get active(): boolean {
    const idle = ['stopped', 'failed', 'unreachable'];
    return this.status !== null && !idle.includes(this.status.state);
  }

  get canStart(): boolean {
    const stopped = ['stopped', 'failed'].includes(this.status?.state ?? '');
    return this.steerable && stopped && !this.pending && !!this.jobs;
  }

  get canCancel(): boolean {
    const busy = this.status?.jobs?.length || liveFeeds(this.status).length;
    return this.steerable && !!busy;
  }

  private get _used(): IDaskCluster | undefined {
    const kernel = this._kernel ?? '';
    return this.clusters
      .filter(one => one.kernels.includes(kernel))
      .sort((a, b) => (b.used[kernel] ?? 0) - (a.used[kernel] ?? 0))[0];
  }

  choose(id: string): void {
    this._select(id, true);
    this.changed.emit();
    void this.refresh();
  }

  /** Show the cluster that this kernel uses, now or once it has one. */
  follow(kernel: string | null): void {
    const same = kernel === this._kernel;
    this._kernel = kernel;
    this._followed = this._used?.id ?? '';
    this._select(this._followed || (same ? this._chosen : ''), false);
    this.changed.emit();
    void this.refresh();
  }

  setCount(job: 'ps' | 'worker', count: string): void {
    this.counts = { ...this.counts, [job]: count };
    this.changed.emit();
  }

  toggleLogs(node: string): void {
    this.logs = this.logs?.node === node ? null : { node, lines: [] };
    this.changed.emit();
    void this.refresh();
  }

  async refresh(): Promise<void> {
    await this._poll.refresh();
    await this._poll.tick;
  }

  startLocal(): Promise<void> {
    return this._perform('The start of Dask', 'Starting Dask…', async () => {
      this._select((await request<{ id: string }>('', 'POST')).id, true);
    });
  }

  closeLocal(cluster: IDaskCluster, discard: boolean): Promise<void> {
    // The dialog before this has named the tables that go.
    const path = `/${cluster.id}${discard ? '?discard=true' : ''}`;
    return this._perform('Closing Dask', 'Closing Dask…', () =>
      request(path, 'DELETE')
    );
  }

  /** `job` limits a cancel to that one. */
  async act(action: Action, job = ''): Promise<void> {
    // The active notebook may change while a dialog is open.
    const { cluster, jobs, _kernel: kernel } = this;
    if (!cluster || this._acting.has(action + job)) {
      return;
    }
    this._acting.add(action + job);
    const [verb, doing] = WORDS[action];
    const path = `/${cluster.id}/${action}${job && `?job=${job}`}`;
    const sized = action === 'start' || action === 'scale';
    const body = sized ? { jobs: { ...jobs, ...this.otherJobs } } : undefined;
    await this._perform(verb, doing, async () => {
      const now = await request<IStatus>(`/${cluster.id}`);
      if (now.state === 'unreachable') {
        throw new Error(now.error);
      }
      const shrinks = Object.entries(jobs ?? {}).some(
        ([name, count]) =>
          count < now.nodes.filter(node => node.job === name).length
      );
      const work = othersWork(cluster, now, kernel ?? '', this.notebookOf, job);
      if (action === 'stop') {
        work.push(...othersRows(now, kernel ?? '', this.notebookOf));
      }
      const harmless = !work.length || (action === 'scale' && !shrinks);
      const effect = action === 'scale' ? 'takes nodes from' : 'ends';
      const question = `${verb} all the same?`;
      if (
        harmless ||
        (await agrees(question, `This ${effect} ${work.join('; ')}.`, verb))
      ) {
        await request(path, 'POST', body);
      } else {
        this._forgetCounts();
      }
    });
    this._acting.delete(action + job);
  }

  private _select(id: string, picked: boolean): void {
    this._chosen = id;
    this._picked = picked;
    if (this._shown !== this.cluster?.id) {
      this._shown = this.cluster?.id;
      this.status = this.logs = null;
      this.error = '';
      this._forgetCounts();
    }
  }

  /** The next snapshot of a running cluster puts its own counts in the fields. */
  private _forgetCounts(): void {
    this._shape = '';
    this.counts = USUAL_COUNTS;
  }

  private async _perform(
    what: string,
    doing: string,
    work: () => Promise<unknown>
  ): Promise<void> {
    this.pending = doing;
    this.error = '';
    this.changed.emit();
    try {
      await work();
    } catch (error) {
      const message = (this.error = `${what} failed. ${messageOf(error)}`);
      this._forgetCounts();
      if (!this.visible()) {
        Notification.error(message, { autoClose: ERROR_MILLISECONDS });
      }
      setTimeout(() => {
        this.error = this.error === message ? '' : this.error;
      }, ERROR_MILLISECONDS);
    }
    this.pending = '';
    await this.refresh();
  }

  private async _fetch(): Promise<void> {
    try {
      this.clusters = (await request<{ clusters: IDaskCluster[] }>('')).clusters;
      const used = this._used;
      const moved = used && used.id !== this._followed;
      this._followed = used?.id ?? '';
      this._select(moved ? used.id : this._chosen, this._picked && !moved);
      await this._fetchChosen();
      this.offline = '';
    } catch (error) {
      this.offline = messageOf(error);
      throw error;
    } finally {
      this.changed.emit();
    }
    if (this.status?.state === 'unreachable') {
      throw new Error(this.status.error); // A rejection makes the poll back off.
    }
  }

  private async _fetchChosen(): Promise<void> {
    const id = this.cluster?.id;
    const status = id ? await request<IStatus>(`/${id}`) : null;
    if (id !== this.cluster?.id) {
      return;
    }
    this.status = status;
    const logs = this.logs;
    if (status && this.active) {
      const count = (job: string) =>
        status.nodes.filter(node => node.job === job).length;
      const [ps, worker] = [count('ps'), count('worker')];
      if (this._shape !== JSON.stringify({ ps, worker })) {
        this._shape = JSON.stringify({ ps, worker });
        this.counts = { ps: String(ps), worker: String(worker) };
      }
      if (logs && status.nodes.some(node => node.name === logs.node)) {
        const path = `/${id}/logs?node=${encodeURIComponent(logs.node)}`;
        logs.lines = (await request<{ lines: string[] }>(path)).lines;
      }
    }
  }
}

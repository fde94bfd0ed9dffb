import { Notification } from '@jupyterlab/apputils';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { IDaskCluster, IStatus, request } from './api';

type Action = 'start' | 'scale' | 'restart' | 'stop' | 'cancel';

const ERROR_MILLISECONDS = 15000;

function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The sidebar's state: which Dask clusters there are, and the chosen one's snapshot. */
export class Model {
  readonly changed = new Signal<this, void>(this);
  clusters: IDaskCluster[] = [];
  status: IStatus | null = null;
  /** As typed, so that a field can be emptied and a mistake stays to be seen. */
  counts = { ps: '1', worker: '2' };
  logs: { node: string; lines: string[] } | null = null;
  /** The action under way, if any. */
  pending = '';
  /** Why the last action failed. */
  error = '';
  /** Why the Jupyter server cannot be polled. */
  offline = '';
  /** The name of the notebook that a kernel runs, if there is one. */
  notebookOf: (kernel: string) => string | undefined = () => undefined;
  /** Whether the sidebar can be seen. */
  visible: () => boolean = () => true;

  private _chosen = '';
  private _kernel = '';
  private _followed = '';
  private _shape = '';
  private readonly _poll = new Poll({
    name: 'dtf-lab',
    factory: () => this._fetch(),
    // The palette's commands need the state too, so a hidden sidebar still polls.
    frequency: { interval: 1000, backoff: true, max: 4000 },
    standby: 'when-hidden'
  });

  /** The chosen cluster. Another notebook's is never taken in its place. */
  get cluster(): IDaskCluster | undefined {
    const alone = !this._kernel && this.clusters.length === 1;
    return (
      this.clusters.find(cluster => cluster.id === this._chosen) ??
      this.clusters.find(cluster => cluster.owned || alone)
    );
  }

  /** The counts as numbers, or null while one of them is not a whole number. */
  get jobs(): { ps: number; worker: number } | null {
    const { ps, worker } = this.counts;
    const whole = [ps, worker].every(text => /^\d+$/.test(text.trim()));
    return whole ? { ps: Number(ps), worker: Number(worker) } : null;
  }

  get canScale(): boolean {
    const changed = JSON.stringify(this.jobs) !== this._shape;
    return this.active && !this.pending && !!this.jobs && changed;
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
    return stopped && !this.pending && !!this.jobs;
  }

  get canCancel(): boolean {
    const live = ['preparing', 'streaming', 'queued'];
    return (
      !!this.status?.jobs?.length ||
      (this.status?.feeds ?? []).some(feed => live.includes(feed.state))
    );
  }

  choose(id: string): void {
    this._select(id);
    this.changed.emit();
    void this.refresh();
  }

  /** Show the cluster that this kernel uses, now or once it has one. */
  follow(kernel: string): void {
    if (kernel !== this._kernel) {
      const used = this.clusters.find(one => one.kernels.includes(kernel));
      this._kernel = kernel;
      this._select(used?.id ?? '');
    }
    this._followed = '';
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
    return this._perform('Starting Dask…', async () => {
      this._select((await request<{ id: string }>('', 'POST')).id);
    });
  }

  closeLocal(): Promise<void> {
    const path = `/${this.cluster?.id}`;
    return this._perform('Closing Dask…', () => request(path, 'DELETE'));
  }

  /** `job` limits a cancel to that one. */
  act(action: Action, job = ''): Promise<void> {
    const doing = {
      start: 'Starting…',
      scale: 'Scaling…',
      restart: 'Restarting…',
      stop: 'Stopping…',
      cancel: 'Cancelling…'
    };
    const path = `/${this.cluster?.id}/${action}${job && `?job=${job}`}`;
    const counted = action === 'start' || action === 'scale';
    const body = counted ? { jobs: this.jobs } : undefined;
    return this._perform(doing[action], () => request(path, 'POST', body));
  }

  private _select(id: string): void {
    const before = this.cluster?.id;
    this._chosen = id;
    if (before !== this.cluster?.id) {
      this.status = this.logs = null;
      this.error = '';
    }
  }

  private async _perform(
    doing: string,
    work: () => Promise<unknown>
  ): Promise<void> {
    this.pending = doing;
    this.error = '';
    this.changed.emit();
    try {
      await work();
    } catch (error) {
      const message = (this.error = messageOf(error));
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
      this.clusters = (
        await request<{ clusters: IDaskCluster[] }>('')
      ).clusters;
      const used = this.clusters.find(one => one.kernels.includes(this._kernel));
      if (used && used.id !== this._followed) {
        this._select((this._followed = used.id));
      }
      await this._fetchChosen();
      this.offline = '';
    } catch (error) {
      this.offline = `The Jupyter server does not answer (${messageOf(error)}).`;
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

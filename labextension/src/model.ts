import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';

import { IDaskCluster, IStatus, request } from './api';

function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The sidebar's state: which Dask clusters there are, and the chosen one's snapshot. */
export class Model {
  readonly changed = new Signal<this, void>(this);
  clusters: IDaskCluster[] = [];
  status: IStatus | null = null;
  counts = { ps: 1, worker: 2 };
  logs: { node: string; lines: string[] } | null = null;
  /** The action under way, if any. */
  pending = '';
  /** Why the last action failed. */
  error = '';
  /** Why the Jupyter server cannot be polled. */
  offline = '';
  /** Polling stands by while this is false. */
  visible: () => boolean = () => true;

  private _chosen = '';
  private _kernel = '';
  private _followed = '';
  private readonly _poll = new Poll({
    name: 'dtf-lab',
    factory: () => this._fetch(),
    frequency: { interval: 1000, backoff: true, max: 30000 },
    standby: () => !this.visible() || document.hidden
  });

  get cluster(): IDaskCluster | undefined {
    return (
      this.clusters.find(cluster => cluster.id === this._chosen) ??
      this.clusters[0]
    );
  }

  get active(): boolean {
    const idle = ['stopped', 'failed', 'unreachable'];
    return this.status !== null && !idle.includes(this.status.state);
  }

  get canStart(): boolean {
    const stopped = ['stopped', 'failed'].includes(this.status?.state ?? '');
    return stopped && !this.pending;
  }

  get canCancel(): boolean {
    const live = ['preparing', 'streaming', 'queued'];
    return (
      this.status?.job?.state === 'running' ||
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
    this._kernel = kernel;
    this._followed = '';
    void this.refresh();
  }

  setCount(job: 'ps' | 'worker', count: number): void {
    this.counts = { ...this.counts, [job]: count };
    this.changed.emit();
  }

  toggleLogs(node: string): void {
    this.logs = this.logs?.node === node ? null : { node, lines: [] };
    this.changed.emit();
    void this.refresh();
  }

  async refresh(): Promise<void> {
    if (this.visible()) {
      await this._poll.refresh();
      await this._poll.tick;
    } else {
      await this._fetch().catch(() => undefined);
    }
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

  act(action: 'start' | 'restart' | 'stop' | 'cancel'): Promise<void> {
    const doing = {
      start: 'Starting…',
      restart: 'Restarting…',
      stop: 'Stopping…',
      cancel: 'Cancelling…'
    };
    const path = `/${this.cluster?.id}/${action}`;
    const body = action === 'start' ? { jobs: this.counts } : undefined;
    return this._perform(doing[action], () => request(path, 'POST', body));
  }

  private _select(id: string): void {
    if (id !== this.cluster?.id) {
      this.status = this.logs = null;
    }
    this._chosen = id;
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
      this.error = messageOf(error);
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
      this.counts = { ps: count('ps'), worker: count('worker') };
      if (logs && status.nodes.some(node => node.name === logs.node)) {
        const path = `/${id}/logs?node=${encodeURIComponent(logs.node)}`;
        logs.lines = (await request<{ lines: string[] }>(path)).lines;
      }
    }
  }
}
